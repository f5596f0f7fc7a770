"""Where a benchmark's JSON goes, and how Ctrl-C ends it."""

import argparse
import json
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moe_jax.files import Name, check_writable, is_stream, read_json_object, user_path, write_whole

MAX_BYTES = 16 * 2**20  # A case takes under 1 KB.


class Output:
    """A file that a run will fill. Making one checks the destination, and changes nothing.

    Earlier results stay until the run has finished, and meanwhile its cases go to NAME.partial.

    Args:
        is_own: whether a JSON object is of the kind that this run writes. No other is replaced.
    """

    def __init__(self, name: Name, is_own: Callable[[dict[str, Any]], bool]) -> None:
        self._name, self._partial = name, None
        if is_stream(name):
            return
        self._partial = name
        if _holds_results(name, is_own):
            self._partial = f"{os.fspath(user_path(name))}.partial"
            _holds_results(self._partial, is_own)

    def save(
        self, document: Mapping[str, Any], *, finished: bool = True, indent: int | None = 1
    ) -> None:
        """A stream gets only the finished document, since it cannot take one back."""
        content = (json.dumps(document, indent=indent) + "\n").encode()
        if finished:
            write_whole(self._name, content)
            if self._partial is not None and self._partial != self._name:
                Path(self._partial).unlink(missing_ok=True)
        elif self._partial is not None:
            write_whole(self._partial, content)


def _holds_results(name: Name, is_own: Callable[[dict[str, Any]], bool]) -> bool:
    """False if it is absent or empty. Raises if it cannot be written, or holds anything else."""
    check_writable(name)
    path = user_path(name)
    if not path.exists() or path.stat().st_size == 0:
        return False
    advice = "It is left as it is: give another name, or remove it."
    try:
        document = read_json_object(name, MAX_BYTES)
    except ValueError as error:
        raise ValueError(f"{error} {advice}") from error
    if not is_own(document):
        raise ValueError(f"{name} holds something other than this command's results. {advice}")
    return True


def output_argument(is_own: Callable[[dict[str, Any]], bool]) -> Callable[[str], Output]:
    """An argparse type, which refuses a bad destination before any work."""

    def output(text: str) -> Output:
        try:
            return Output(text, is_own)
        except (OSError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return output


def has_keys(*keys: str) -> Callable[[dict[str, Any]], bool]:
    return lambda document: set(document) == set(keys)


def end_on_ctrl_c() -> None:
    """Let Ctrl-C end the process as `kill` does. KeyboardInterrupt would wait for the compiler."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A shell's `&` ignores it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
