"""The manual's examples run, its links lead somewhere, and its signatures are the real ones."""

import ast
import pathlib
import re

import pytest

from moe_jax.runner import registry
from tests.test_public_names import signatures

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """The Python blocks, but for those that follow a comment `<!-- not run: why -->`."""
    pattern = r"(<!-- not run: [^\n]+ -->\n)?```python\n(.*?)```"
    return [code for mark, code in re.findall(pattern, page.read_text("utf-8"), re.S) if not mark]


def anchors(page):
    without_targets = re.sub(r"\]\([^)]*\)", "]", page.read_text("utf-8"))
    headings = re.findall(r"^#+ (.+)$", without_targets, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def documented_signatures():
    """The entries of api.md by full name, spelt as `signatures` spells them."""
    page = (ROOT / "docs/api.md").read_text("utf-8")
    for module, section in re.findall(r"^## In `(\S+)`$(.*?)(?=^## |\Z)", page, re.M | re.S):
        for name, parameters in re.findall(r"^- `([\w.]+)\(([^`]*)\)`", section, re.M):
            words = ast.unparse(ast.parse(f"def f({parameters}): pass").body[0].args)
            positional, _, named = words.partition("*, ")
            named = [word if word[0] == "*" else f"*{word}" for word in named.split(", ") if word]
            yield f"{module}.{name}", " ".join([*positional.replace(",", "").split(), *named])


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_one_after_another(page, monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))
    names = {}
    for code in examples(page):
        exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_api_page_has_every_public_name_with_its_parameters():
    documented = dict(documented_signatures())
    real = {name: re.sub(r"^self ?", "", words) for name, words in signatures().items()}
    assert documented == {name: real.get(name) for name in documented}

    # Subclasses share their base's entry for a method, and so do two exports of one function.
    entries = {(name.split(".")[-1], words) for name, words in documented.items()}
    assert not [name for name, words in real.items() if (name.split(".")[-1], words) not in entries]
