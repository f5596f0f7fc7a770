"""Fill Triton's disk cache ahead of the timing, in parallel."""

import collections
import functools
import itertools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

from benchmarks.peers.harness import Batch
from benchmarks.peers.sglang.forward import align, forward
from benchmarks.peers.sglang.tilings import Config, candidate_configs
from benchmarks.peers.sglang.weights import Layer
from benchmarks.peers.sglang.wheel import load
from moe_jax.bench.cases import Case, Shape
from moe_jax.bench.results import describe


@functools.cache
def _abstract_layer(shape: Shape, scheme: str) -> Layer:
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    w1 = empty(shape.experts, 2 * shape.intermediate, shape.hidden)
    return Layer.build(w1, empty(shape.experts, shape.hidden, shape.intermediate), scheme)


def compile_only(root: Path, case: Case, config: Config) -> None:
    """Put a case's kernels in Triton's disk cache, without allocating or launching anything."""
    load(root, pdl=True)
    shape, empty = case.shape, functools.partial(torch.empty, device="meta")
    batch = Batch(
        empty(case.tokens, shape.hidden, dtype=torch.bfloat16),
        empty(case.tokens, shape.top_k, dtype=torch.int32),
        empty(case.tokens, shape.top_k, dtype=torch.float32),
    )
    alignment = align(batch.ids, config.up.block_m, shape.experts)
    run = triton.JITFunction.run

    def warm_up(kernel: triton.JITFunction, *args: Any, **kwargs: Any) -> Any:
        return run(kernel, *args, **kwargs | {"warmup": True})

    with mock.patch.object(triton.JITFunction, "run", warm_up):
        forward(_abstract_layer(shape, case.scheme), config, batch, alignment)


def _exit_with_parent() -> None:
    """A pool's processes would wait for ever on a parent that was killed for taking too long."""

    def watch() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _jobs(root: Path, cases: Sequence[Case]) -> list[tuple[Case, Config]]:
    """Cases share kernels. Each tiling's uses are far apart, so the later find them on disk."""
    uses: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)
    jobs = [(case, config) for case in cases for config in candidate_configs(root, case)]
    return sorted(jobs, key=lambda job: next(uses[job[0].scheme, job[1].up, job[1].down]))


def precompile(root: Path, cases: Sequence[Case], processes: int) -> None:
    """Only saves time: whatever fails here is compiled again, and reported, when it is run."""
    began = time.perf_counter()
    jobs = _jobs(root, cases)
    errors: list[BaseException] = []
    spawn = multiprocessing.get_context("spawn")
    try:
        with ProcessPoolExecutor(processes, spawn, _exit_with_parent) as pool:
            done = wait([pool.submit(compile_only, root, *job) for job in jobs]).done
        errors = [error for future in done if (error := future.exception())]
    except (OSError, RuntimeError) as error:
        errors = [error]
    failures = f"; {len(errors)} failed ({describe(errors[0])})" if errors else ""
    seconds = time.perf_counter() - began
    print(f"compiled {len(jobs)} configurations in {seconds:.0f} s{failures}", file=sys.stderr)
