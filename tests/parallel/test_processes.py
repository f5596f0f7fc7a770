"""Real processes on the loopback interface: joined by gloo on a CPU, and by NCCL on one GPU.

NCCL refuses two ranks on one card of one host. With a host id of its own, each process is a host
to it, and they talk through sockets. The card serves them in turn, so this checks values and the
order of the collectives, and says nothing of speed.
"""

import contextlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import numpy as np
import pytest

from tests.layers import TOLERANCE, in_float32, relative_error
from tests.parallel.meshes import EXACT, on_one_device
from tests.parallel.worker import HEARTBEAT_SECONDS, LIFETIME_SECONDS, SAVED, Job, layer_of

ROOT = pathlib.Path(__file__).parents[2]
FP8_TOLERANCE = 6e-2  # fp8 keeps 4 bits of each value, and a rank rounds what has been rounded.

# All run at once, in 16 processes.
ON_ONE_GPU = [
    Job("cuda", 2, 1, ["standard", "prefill", "normal"], lingers=True),
    Job("cuda", 2, 1, ["low_latency", "all_gather", "ragged"], lingers=False),
    Job("cuda", 4, 1, ["standard", "normal", "fp8"], lingers=False),
    Job("cuda", 4, 1, ["prefill", "low_latency", "fsdp"], lingers=False),
    Job("cuda", 4, 1, ["all_gather", "two levels", "int4"], lingers=False),
]


def environment(job, index):
    own = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    if job.platform == "cpu":
        return own
    fallback = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"
    return own | {
        "NCCL_HOSTID": f"rank{index}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
        "XLA_FLAGS": f"{own.get('XLA_FLAGS', '')} {fallback}",
        "XLA_PYTHON_CLIENT_ALLOCATOR": "bfc",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


class Worker(NamedTuple):
    process: subprocess.Popen
    log: pathlib.Path

    def has_saved(self):
        return SAVED in self.log.read_text()

    def has_failed(self):
        return self.process.poll() not in (None, 0) or "Traceback" in self.log.read_text()


@contextlib.contextmanager
def started(job, index):
    log = pathlib.Path(job.folder, f"{index}.log")
    command = [sys.executable, "-m", "tests.parallel.worker", json.dumps(job), str(index)]
    with log.open("w") as file:
        env = environment(job, index)
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file)
    try:
        yield Worker(process, log)
    finally:
        process.kill()
        process.wait()


def with_addresses(jobs, folder):
    with contextlib.ExitStack() as stack:  # All at once, so that no two get the same port.
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in jobs]
        ports = [probe.getsockname()[1] for probe in probes]
    for job, port in zip(jobs, ports, strict=True):
        (own := folder / str(port)).mkdir()
        yield job._replace(port=port, folder=str(own))


def comes_true(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def faults_of(job, workers, expected):
    """The logs if a process failed, and otherwise each result that is not one device's."""

    def have_saved():
        return all(worker.has_saved() for worker in workers)

    comes_true(lambda: have_saved() or any(map(Worker.has_failed, workers)), LIFETIME_SECONDS)
    if not have_saved():
        return [f"{job}: {worker.log.read_text()[-3000:]}" for worker in workers]
    faults = []
    for name, arrays in zip(job.cases, expected, strict=True):
        usual = TOLERANCE["bfloat16"] if job.platform == "cuda" else EXACT
        parts = [dict(np.load(path)) for path in pathlib.Path(job.folder).glob(f"{name} *.npz")]
        for key, array in arrays.items():
            error = relative_error(np.fmax.reduce([part[key] for part in parts]), array)
            if not error <= (FP8_TOLERANCE if name == "fp8" else usual):
                faults.append(f"{name} on {job.processes} processes: {key} is {error:.2g} off")
    return faults


def one_devices(job, name):
    layer = layer_of(job, name)
    experts = layer.experts
    wide = in_float32(layer)._replace(experts=experts if experts.scheme else in_float32(experts))
    return jax.device_get(on_one_device()(wide))


def check_clusters(jobs, folder):
    """The first job must linger."""
    jobs = list(with_addresses(jobs, folder))
    with contextlib.ExitStack() as stack:
        clusters = [
            [stack.enter_context(started(job, index)) for index in range(job.processes)]
            for job in jobs
        ]
        expected = [[one_devices(job, name) for name in job.cases] for job in jobs]
        # The one that lingers is ended first, since meanwhile it keeps the GPU busy.
        faults, (*survivors, victim) = faults_of(jobs[0], clusters[0], expected[0]), clusters[0]
        was_running = not any(map(Worker.has_failed, clusters[0]))
        victim.process.kill()
        # Having raised, a process waits at JAX's shutdown barrier until the heartbeat is missed.
        have_ended = comes_true(
            lambda: all(worker.process.poll() for worker in survivors), 3 * HEARTBEAT_SECONDS
        )
        for others in zip(jobs[1:], clusters[1:], expected[1:], strict=True):
            faults += faults_of(*others)

    assert not faults, "\n".join(faults)
    assert was_running and have_ended, survivors[0].log.read_text()
    assert -signal.SIGALRM not in [worker.process.returncode for worker in survivors]


def test_cpu_processes_match_one_device_and_fail_when_one_is_killed(tmp_path):
    check_clusters([Job("cpu", 2, 2, ["all_gather", "two levels"], lingers=True)], tmp_path)


@pytest.mark.gpu
def test_every_dispatcher_over_nccl_matches_one_device_and_fails_when_one_is_killed(tmp_path):
    check_clusters(ON_ONE_GPU, tmp_path)
