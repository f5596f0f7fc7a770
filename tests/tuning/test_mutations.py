"""A changed tuning file gives the tuning that it spells, or an error that names the cause."""

import json
import random
from pathlib import Path

import pytest

from moe_jax import Tuning
from moe_jax.tuning.file import add_entries
from tests.limits import a_second_and_little_memory
from tests.tuning.tunable import entry

TEXT = (Path(__file__).parent / "version_1.json").read_text()
SIZES = [1, 7, 2**31 - 1]
NAMES = ["", "8", "größe :100: [b]"]
VALUES = [*SIZES, *NAMES, None, True, False, 0, -3, 2**31, 10**400, 8.0, 1e999, "x" * 201, [8], {}]
# What docs/tuning.md allows of these values.
ALLOWED = {
    "version": [1],
    "entries": [],
    **dict.fromkeys(["hidden", "intermediate", "experts", "tokens", "top_k"], SIZES),
    **dict.fromkeys(["rows", "up_features", "down_features"], (*SIZES, None)),
    **dict.fromkeys(["device", "backend", "dtype"], NAMES),
    **dict.fromkeys(["microseconds", "rule_microseconds"], VALUES),
    "scheme": [*NAMES, None],
    "gated": [True, False],
    "tiles": [{}],
}
OPTIONAL = {"rows", "up_features", "down_features", "microseconds", "rule_microseconds"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.json"


def assert_spelt_by(tuning, document):
    for found, row in zip(tuning.entries, document["entries"], strict=True):
        fields = {**found.workload._asdict(), "tokens": found.tokens, "top_k": found.top_k}
        assert repr(fields) == repr({name: row[name] for name in fields})
        assert vars(found.tiles) == dict.fromkeys(vars(found.tiles)) | row["tiles"]


def test_a_changed_field_is_read_as_it_stands_or_named(path):
    rng, accepted = random.Random(0), 0
    for _ in range(1000):
        document = json.loads(TEXT)
        row = rng.choice(document["entries"])
        holder = rng.choice([document, row, row, row, row["tiles"]])
        key, value = rng.choice(list(holder)), rng.choice(VALUES)
        change = rng.choice(["set", "set", "set", "remove", "misspell"])
        if change == "set":
            holder[key], is_valid = value, repr(value) in map(repr, ALLOWED[key])
        else:
            value, is_valid = holder.pop(key), change == "remove" and key in OPTIONAL
            holder.update({f"{key}_": value} if change == "misspell" else {})
        path.write_text(json.dumps(document))

        if is_valid:
            assert_spelt_by(Tuning.load(path), document)
            accepted += 1
        else:
            cause = "entry 1" if (key, value, change) == ("entries", [8], "set") else key
            with pytest.raises(ValueError, match=rf"t\.json: .*{cause}") as caught:
                Tuning.load(path)
            assert len(str(caught.value)) < len(str(path)) + 250
    assert 100 < accepted < 900


def test_changed_bytes_are_read_as_they_stand_or_refused(path):
    rng, accepted = random.Random(1), 0
    for _ in range(1000):
        content = bytearray(TEXT.encode())
        start = rng.randrange(len(content))
        end = start + rng.choice([0, 1, 1, 9, len(content)])
        content[start:end] = rng.choice([b"", b"0", b"-", b" ", b'"', b"[", rng.randbytes(2)])
        path.write_bytes(content)
        try:
            tuning = Tuning.load(path)
        except ValueError as error:
            assert f"{path} is not valid JSON: " in str(error) or f"tuning {path}: " in str(error)
        else:
            assert_spelt_by(tuning, json.loads(content))
            accepted += 1
    assert 50 < accepted < 900


def with_entries(count):
    row = json.loads(TEXT)["entries"][0]
    return json.dumps({"version": 1, "entries": [row | {"tokens": n + 1} for n in range(count)]})


PAST_A_LIMIT = {
    "larger than the limit of 8 MiB": lambda: TEXT + " " * 2**23,
    "deeper than the limit of 32 levels": lambda: "[" * 200_000,
    "deeper than the limit of 32": lambda: TEXT.replace("1.5", "[" * 600 + "]" * 600),
    "10,001 entries, above the limit of 10,000": lambda: with_entries(10_001),
    "tokens=1000.*; the limit is 2,147,483,647": lambda: TEXT.replace("1024", str(10**400)),
    "rows=2147483648; the limit is": lambda: TEXT.replace("64", str(2**31)),
    "the limit is 200 characters": lambda: TEXT.replace("cpu", "x" * 10**6),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_at_once(path, message):
    path.write_text(PAST_A_LIMIT[message]())

    with a_second_and_little_memory(), pytest.raises(ValueError, match=rf"t\.json.*{message}"):
        Tuning.load(path)


def test_an_endless_file_is_refused_at_once():
    with a_second_and_little_memory(), pytest.raises(ValueError, match="limit of 8 MiB"):
        Tuning.load("/dev/zero")


def test_a_full_file_opens_and_is_not_grown_until_it_would_not(path):
    path.write_text(with_entries(10_000))

    with pytest.raises(ValueError, match="would pass the limit of 10,000 entries"):
        add_entries(path, [entry(1, 1)])

    assert len(Tuning.load(path).entries) == 10_000
