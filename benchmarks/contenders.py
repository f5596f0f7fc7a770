"""Who takes part in a comparison. Each is built in its own process, and imports only there."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from benchmarks.peers.sglang.wheel import VERSION
from moe_jax.bench.cases import Case
from moe_jax.bench.layer import RAGGED_DOT, fused_moe_work, ragged_dot_work
from moe_jax.bench.results import OURS, Measurement, describe
from moe_jax.bench.trial import Trial, Work, compile_all, measure

SGLANG = f"sglang-{VERSION}-triton"
TORCH = "torch-grouped-mm"
CUBLAS = "cublas-bmm"
HUMMING = "humming-0.1.21"


class Contender(Protocol):
    packages: tuple[str, ...]  # Those whose versions are worth recording, besides JAX's.

    def prepare(self, cases: Sequence[Case]) -> None:
        """Compile. Others do the same meanwhile, so time nothing and keep no device memory."""

    def measure(self, case: Case) -> Measurement:
        """Check and time a case, with the device to oneself."""

    def device_name(self) -> str: ...

    def use_device(self) -> None:
        """Run anything at all. This raises once a fault has left the device unusable."""


class JaxContender:
    packages: tuple[str, ...] = ()

    def __init__(self, work: Callable[[Case], Work]) -> None:
        self.work = work
        self.trials: dict[Case, Future[Trial]] = {}
        self.refusals: dict[Case, str] = {}

    def prepare(self, cases: Sequence[Case]) -> None:
        works = {}
        for case in cases:
            try:
                works[case] = self.work(case)
            except ValueError as error:
                self.refusals[case] = describe(error)
        self.trials = compile_all(works, threads=2)  # One lowers while the other compiles.

    def measure(self, case: Case) -> Measurement:
        if case in self.refusals:
            return Measurement(failure=self.refusals[case])
        return measure(self.trials[case])

    def device_name(self) -> str:
        return jax.devices()[0].device_kind

    def use_device(self) -> None:
        float(jnp.ones(()) + 1)


def in_own_dtypes(
    step: Callable[[PyTree, PyTree], PyTree],
    weights: Callable[[], PyTree],
    batches: Callable[[], Sequence[PyTree]],
) -> Callable[[PyTree, PyTree], PyTree]:
    """`step` as a `Work`'s reference, on its arguments as they were before they were widened."""

    def reference(*widened: PyTree) -> PyTree:
        types = jax.eval_shape(lambda: (weights(), batches()[0]))
        arguments = jax.tree.map(lambda array, like: array.astype(like.dtype), widened, types)
        return jax.tree.map(lambda array: array.astype("float32"), step(*arguments))

    return reference


class Settings(NamedTuple):
    device: str  # "cuda" or "cpu".
    backend: str  # Ours.
    sglang_root: Path  # The unpacked wheel.


def build(name: str, settings: Settings, processes: int) -> Contender:
    """`processes` is how many the contender may compile in, over all of its jobs."""
    if name == OURS:
        return JaxContender(lambda case: fused_moe_work(case, settings.backend))
    if name == RAGGED_DOT:
        return JaxContender(ragged_dot_work)
    if name == SGLANG:
        from benchmarks.peers.sglang.contender import SGLang

        return SGLang(settings.device, settings.sglang_root, processes)
    if name == TORCH:
        from benchmarks.peers.torch_grouped import TorchGrouped

        return TorchGrouped(settings.device)
    if name == CUBLAS:
        from benchmarks.peers.cublas import Cublas

        return Cublas(settings.device)
    if name == HUMMING:
        from benchmarks.peers.humming import Humming

        return Humming(settings.device)
    raise ValueError(f"Unknown contender {name!r}.")
