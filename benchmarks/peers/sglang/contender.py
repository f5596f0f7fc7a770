"""Time SGLang with each candidate tiling, and keep the fastest."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers import harness
from benchmarks.peers.sglang.forward import Alignment, align, forward
from benchmarks.peers.sglang.precompile import precompile
from benchmarks.peers.sglang.tilings import Config, candidate_configs
from benchmarks.peers.sglang.weights import Layer
from benchmarks.peers.sglang.wheel import KERNELS, load
from moe_jax.bench.cases import Case, Shape
from moe_jax.bench.results import Measurement, describe
from moe_jax.bench.timing import SECONDS, seconds_for

_FINALISTS = 4


@functools.lru_cache(maxsize=1)
def _layer(shape: Shape, scheme: str, device: str) -> Layer:
    sys.modules[KERNELS].clear_b_tma_desc_cache()  # It keeps the previous weights alive.
    return Layer.build(*harness.make_weights(shape, device), scheme)


class SGLang(harness.TorchContender):
    packages = ("torch", "triton")

    def __init__(self, device: str, root: Path, processes: int) -> None:
        """``root`` holds the unpacked wheel."""
        super().__init__(device)
        self.root, self.processes = root, processes
        load(root, pdl=device == "cuda")

    def prepare(self, cases: Sequence[Case]) -> None:
        if self.device == "cuda":
            precompile(self.root, cases, self.processes)

    def measure(self, case: Case) -> Measurement:
        layer = _layer(case.shape, case.scheme, self.device)
        batches = harness.make_batches(case, self.device)
        expected = harness.reference(batches[0], *layer.exact)

        @functools.cache
        def alignments(block: int) -> list[Alignment]:
            return [align(batch.ids, block, case.shape.experts) for batch in batches]

        def trial(config: Config, seconds: float) -> Measurement:
            calls = [
                functools.partial(forward, layer, config, *inputs)
                for inputs in zip(batches, alignments(config.up.block_m), strict=True)
            ]
            error = harness.checked_error(calls[0](), expected, case.scheme)
            return Measurement(harness.time_calls(calls, self.device, seconds), error)

        shipped, *others = candidate_configs(self.root, case)
        times: dict[Config, float] = {}
        for config in (shipped, *others):
            try:
                times[config] = trial(config, SECONDS / 5).microseconds
            except Exception as error:
                print(f"dropped {case} [{config}]: {describe(error)}", file=sys.stderr)
        # A dip of the card's clock during so short a trial can hide the best, so try again.
        for config in sorted(times, key=times.__getitem__)[:_FINALISTS]:
            times[config] = min(times[config], trial(config, SECONDS / 5).microseconds)
        # The winner is timed afresh, so that the figure is not the luckiest of several draws.
        best = min(times, key=times.__getitem__, default=shipped)
        as_shipped = f"{times[shipped]} µs" if shipped in times else "failed"
        timed = trial(best, seconds_for(case.tokens))
        return timed._replace(config=f"{best}; as shipped ({shipped}): {as_shipped}")
