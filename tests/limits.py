"""A machine with little to spare."""

import contextlib
import resource
import time
from pathlib import Path


@contextlib.contextmanager
def _capped(kind, cap):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (cap, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def disk_with_room_for(size):
    return _capped(resource.RLIMIT_FSIZE, size)


@contextlib.contextmanager
def a_second_and_little_memory():
    """The block may take 512 MiB, and a second of its own, however busy the machine is."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    began = time.thread_time()
    with _capped(resource.RLIMIT_AS, used + 2**29):
        yield
    assert time.thread_time() - began < 1
