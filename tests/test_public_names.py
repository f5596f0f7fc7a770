"""What was released stays. `public_names.json` lists it, and may only grow.

After adding a name or an argument, run this file to write the list again.
"""

import inspect
import json
import pathlib

import moe_jax
import moe_jax.parallel

PINNED = pathlib.Path(__file__).with_name("public_names.json")


def describe(parameter):
    """Like `name=default`, with a `*` in front if it can be given only by name."""
    default = parameter.default
    is_plain = isinstance(default, bool | int | float | str | tuple | None)
    suffix = "" if default is parameter.empty else f"={default!r}" if is_plain else "=..."
    marks = {parameter.KEYWORD_ONLY: "*", parameter.VAR_KEYWORD: "**"}
    return f"{marks.get(parameter.kind, '')}{parameter.name}{suffix}"


def callables():
    for module in (moe_jax, moe_jax.parallel):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path, value
                continue
            yield path, value if issubclass(value, tuple) else value.__init__
            for method, function in inspect.getmembers(value, inspect.isroutine):
                is_ours = (getattr(function, "__module__", None) or "").startswith("moe_jax")
                if is_ours and (method == "__call__" or not method.startswith("_")):
                    yield f"{path}.{method}", function


def signatures():
    return {
        path: " ".join(map(describe, inspect.signature(function).parameters.values()))
        for path, function in callables()
    }


def test_the_public_names_and_their_arguments_are_the_pinned_ones():
    assert signatures() == json.loads(PINNED.read_text("utf-8"))


if __name__ == "__main__":
    PINNED.write_text(json.dumps(signatures(), indent=1) + "\n", "utf-8")
