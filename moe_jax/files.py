"""The files that users name: finding them, reading JSON within limits, and writing them whole."""

import contextlib
import ctypes
import errno
import json
import os
import secrets
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Name = str | os.PathLike[str]

MAX_DEPTH = 32  # Of lists and objects. Python's own `repr` and `json` recurse through them.
_STDOUT, _STDERR = 1, 2
_handler_in_c = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def user_path(name: Name) -> Path:
    """`name` with its `~` or `~user` expanded. A file's name may start with `~` too."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path's own raises RuntimeError.
    top, *below = path.parts or [""]
    if top.startswith("~") and below and not Path(top).exists():
        raise FileNotFoundError(f"Cannot find {name}: there is no user or folder {top}.")
    return path


def read_json_object(name: Name, max_bytes: int, *, unique_keys: bool = False) -> dict[str, Any]:
    """Raises ValueError, with the file's name, past `max_bytes` or `MAX_DEPTH`.

    Of a key's two values the last holds, unless `unique_keys` makes them an error.
    """
    with user_path(name).open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # That of a pipe is 0.
        content = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    if max(size, len(content)) > max_bytes:
        raise ValueError(f"{name} is larger than the limit of {max_bytes / 2**20:g} MiB.")
    too_deep = ValueError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        document = json.loads(content, object_pairs_hook=_unique if unique_keys else None)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise ValueError(f"{name} holds a {type(document).__name__}; it must be a JSON object.")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        members = (node.values() if type(node) is dict else node for node in level)
        level = [inner for own in members for inner in own if type(inner) in (dict, list)]
    if level:
        raise too_deep
    return document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value is not found[key] and value != found[key]:
                raise ValueError(f"an object has two values for {key[:80]!r}")
    return found


def is_stdout(name: Name) -> bool:
    return _descriptor(user_path(name)) == _STDOUT


def is_stream(name: Name) -> bool:
    """Whether it is a pipe, a device or this process's own output, which cannot be replaced."""
    path = user_path(name)
    return path.is_fifo() or path.is_char_device() or _descriptor(path) is not None


def check_writable(name: Name) -> None:
    """Raises the OSError that `write_whole` would, and changes nothing."""
    if not is_stream(name):
        with _draft(name) as (draft, _):
            draft.write_bytes(b"\n")  # An empty file fits on a full disk.


def write_whole(name: Name, content: bytes) -> None:
    """Leave the file with all of `content`, or as it was. A stream is only written to."""
    path = user_path(name)
    if is_stream(path):
        descriptor = _descriptor(path)
        sys.stdout.flush()
        # Opening /dev/stdout anew would empty a log that it is appended to.
        with _named(name), open(descriptor or path, "wb", closefd=not descriptor) as stream:
            stream.write(content)
        return
    with _draft(name) as (draft, target):
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Some file systems report a full disk no sooner.
        draft.replace(target)


def check_new_folder(name: Name, *, outside: Path) -> None:
    """Raises if something has this name already, or if it would lie within `outside`."""
    path = user_path(name)
    if os.path.lexists(path):
        raise FileExistsError(f"{name} exists, and is never overwritten. Give a new name.")
    if path.resolve().is_relative_to(outside.resolve()):
        raise ValueError(f"{name} lies within {outside}, which must not change. Give another.")


@contextlib.contextmanager
def new_folder(name: Name) -> Iterator[Path]:
    """A draft to fill. It takes this name if the block ends well, and is removed if not."""
    target = user_path(name)
    draft = target.parent / f"moe-jax-unfinished-{secrets.token_hex(4)}"
    with _named(name), _kill_unwinds():
        try:
            draft.mkdir(parents=True)
            yield draft
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())  # Some file systems report a full disk no sooner.
            if os.path.lexists(target):  # A rename would replace an empty folder.
                raise FileExistsError(errno.EEXIST, "it has been made in the meantime")
            draft.rename(target)
        finally:
            with _signals_held():
                shutil.rmtree(draft, ignore_errors=True)


def _descriptor(path: Path) -> int | None:
    """That of the standard output or error, if the path leads to where they go."""
    for descriptor in (_STDOUT, _STDERR):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


@contextlib.contextmanager
def _draft(name: Name) -> Iterator[tuple[Path, Path]]:
    """An empty file that can take the target's place by a rename, and the target, past links."""
    target = Path(os.path.realpath(user_path(name)))
    draft = target.parent / f".moe-jax-{secrets.token_hex(8)}"
    with _named(name), _signals_held():
        try:
            os.close(os.open(target, os.O_WRONLY))  # A rename would not heed a read-only file.
            old = target.stat()
        except FileNotFoundError:
            old = None
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        try:
            if old:
                for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
                    # Only root may give a file away, and Windows has no chown.
                    with contextlib.suppress(OSError, AttributeError):
                        os.chown(draft, user, group)
                draft.chmod(stat.S_IMODE(old.st_mode))
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _named(name: Name) -> Iterator[None]:
    """Errors name the user's file, and not the draft."""
    try:
        yield
    except OSError as error:
        named = type(error)(f"Cannot write {name}: {error.strerror or error}.")
        named.errno = error.errno
        raise named from error


def _can_borrow(number: int) -> bool:
    """Whether a signal's handler can be replaced, and put back afterwards.

    `signal` does not see one that was set from C, as `jax.distributed` sets its own for `kill`.
    """
    if threading.current_thread() is not threading.main_thread():  # No other may set handlers.
        return False
    known = signal.getsignal(number)
    return callable(known) or known == _handler_in_c(number)


class _Killed(BaseException):
    pass


@contextlib.contextmanager
def _kill_unwinds() -> Iterator[None]:
    """Where `kill` would end the process at once, it does so when the block has cleaned up."""
    if not _can_borrow(signal.SIGTERM) or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(*_: object) -> None:
        raise _Killed

    try:
        signal.signal(signal.SIGTERM, unwind)
        yield
    except _Killed:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # A container's first process lives on.
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Ctrl-C and `kill` act when the block has ended, so that they leave no draft behind."""
    held: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in filter(_can_borrow, (signal.SIGINT, signal.SIGTERM))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)
