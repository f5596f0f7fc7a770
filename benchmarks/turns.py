"""Run jobs in processes that all compile at once, and then take turns on the device.

Compiling is most of a comparison's wall time, and tracing holds the interpreter's lock: hence
processes. None measures until all have compiled, so that a timing has the device and the host to
itself. A process ends with its turn, which frees its memory. If a case hangs or faults the device,
its process is killed and the job's remaining cases start afresh in another round. So does a job
that found the device's memory taken while it compiled, unless all did.
"""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.contenders import Contender
from moe_jax.bench.cases import Case
from moe_jax.bench.output import end_on_ctrl_c
from moe_jax.bench.results import OUT_OF_MEMORY, Measurement, describe, versions


class Job(NamedTuple):
    name: str
    build: Callable[[], Contender]  # Must pickle.
    cases: Sequence[Case]


class Patience(NamedTuple):
    """The seconds after which a process counts as hung."""

    compiling: float = 600
    measuring: float = 45  # For each case.


class Ready(NamedTuple):
    name: str
    device: str
    versions: dict[str, str]


class Measured(NamedTuple):
    name: str
    case: Case
    measurement: Measurement


def take_turns(jobs: Sequence[Job], patience: Patience) -> Iterator[Ready | Measured]:
    """Yields each job when it has compiled, and each case once, measured or failed."""
    while jobs:
        workers = [_Worker(job) for job in jobs]
        try:
            deadline = time.monotonic() + patience.compiling
            for worker in workers:
                yield from worker.await_compiling(deadline)
            crowded = [it for it in workers if OUT_OF_MEMORY in (it.failure or "")]
            postponed = crowded if len(crowded) < len(workers) else []
            jobs = [it.job for it in postponed]
            for worker in (it for it in workers if it not in postponed):
                if left := (yield from worker.take_turn(patience.measuring)):
                    jobs.append(worker.job._replace(cases=left))
        finally:
            for worker in workers:
                worker.stop()


class _Worker:
    """The parent's end of a job's process."""

    def __init__(self, job: Job) -> None:
        spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.job, self.pending = job, list(job.cases)
        self.failure: str | None = None  # Of compiling.
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(job, theirs))
        self.process.start()
        theirs.close()

    def await_compiling(self, deadline: float) -> Iterator[Ready]:
        try:
            yield self._receive(max(0, deadline - time.monotonic()))
        except ChildProcessError as error:
            self.failure = f"while compiling: {error}"
            self.stop()

    def take_turn(self, seconds: float) -> Generator[Measured, None, list[Case]]:
        """Returns the cases that were not reached."""
        if self.failure:
            failed = Measurement(failure=self.failure)
            yield from (Measured(self.job.name, case, failed) for case in self.pending)
            return []
        usable = True
        while self.pending and usable:
            case = self.pending.pop(0)
            try:
                self.pipe.send(case)
                measurement, usable = self._receive(seconds)
            except (ChildProcessError, ConnectionError) as error:
                measurement, usable = Measurement(failure=str(error)), False
            yield Measured(self.job.name, case, measurement)
        self.stop()
        return self.pending

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def _receive(self, seconds: float) -> Any:
        if not self.pipe.poll(seconds):
            raise ChildProcessError("timed out")
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise ChildProcessError(f"the process ended with {self.process.exitcode}") from None
        if isinstance(message, ChildProcessError):
            raise message
        return message


def _serve(job: Job, pipe: Connection) -> None:
    """Compile, and then measure each case that the parent sends, until killed."""
    end_on_ctrl_c()
    try:
        contender = job.build()
        contender.prepare(job.cases)
        pipe.send(Ready(job.name, contender.device_name(), versions(*contender.packages)))
    except Exception as error:
        traceback.print_exc(limit=-3)
        pipe.send(ChildProcessError(describe(error)))
        return
    while True:
        case = pipe.recv()
        try:
            measurement = contender.measure(case)
        except Exception as error:
            traceback.print_exc(limit=-3)
            measurement = Measurement(failure=describe(error))
        pipe.send((measurement, measurement.failure is None or _is_usable(contender)))


def _is_usable(contender: Contender) -> bool:
    try:
        contender.use_device()
    except Exception:
        return False
    return True
