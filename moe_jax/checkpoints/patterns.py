"""Regular expressions from a config. One may take for ever, and `re` cannot be interrupted."""

import json
import subprocess
import sys
from collections.abc import Sequence

_SECONDS = 2
_MATCH = """
import contextlib, json, re, sys
with contextlib.suppress(ImportError, OSError, ValueError):  # Not every system can cap memory.
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (2**28, 2**28))
patterns, names = json.load(sys.stdin)
patterns = list(enumerate(map(re.compile, patterns)))
print(json.dumps([next((i for i, it in patterns if it.match(name)), None) for name in names]))
"""


def first_matches(patterns: Sequence[str], names: Sequence[str], where: str) -> list[int | None]:
    """For each name, the index of the first pattern that matches its start. A child looks."""
    if not (patterns and names):
        return [None] * len(names)
    try:
        child = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _MATCH],
            input=json.dumps([patterns, names]),
            capture_output=True,
            encoding="utf-8",
            timeout=_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        cause = f"they take over {_SECONDS} seconds"
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2][:200]
    else:
        return json.loads(child.stdout)
    raise ValueError(f"The patterns {where} cannot be used: {cause}.")
