"""Two real processes, joined by `jax.distributed` and gloo on the loopback interface."""

import os
import pathlib
import socket
import subprocess
import sys
import time

import pytest

from tests.parallel.worker import CHECKED, HEARTBEAT_SECONDS

ROOT = pathlib.Path(__file__).parents[2]
MOST_SECONDS_TO_CHECK = 240


@pytest.fixture
def workers(tmp_path):
    """The processes, and the files that they write to."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs = [tmp_path / f"{index}.log" for index in range(2)]
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    processes = []
    for index, log in enumerate(logs):
        command = [sys.executable, "-m", "tests.parallel.worker", str(port), str(index)]
        with log.open("w") as file:
            processes.append(
                subprocess.Popen(command, cwd=ROOT, env=direct, stdout=file, stderr=file)
            )
    yield processes, logs
    for process in processes:
        process.kill()
        process.wait()


def comes_true(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def test_two_processes_match_one_device_and_neither_outlives_the_other(workers):
    (survivor, victim), logs = workers

    def checked():
        return all(CHECKED in log.read_text() for log in logs)

    def failed():
        return survivor.poll() is not None or any("Traceback" in log.read_text() for log in logs)

    comes_true(lambda: checked() or failed(), MOST_SECONDS_TO_CHECK)
    assert checked() and not failed(), "\n".join(log.read_text() for log in logs)

    victim.kill()

    assert comes_true(failed, HEARTBEAT_SECONDS)
    # Having raised, it waits at JAX's shutdown barrier until the heartbeat is missed.
    assert survivor.wait(timeout=2 * HEARTBEAT_SECONDS) != 0
