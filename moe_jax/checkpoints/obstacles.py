"""Which quantised checkpoints transformers 5.27 cannot load, though they are true to their format.

Where it fails, it mostly goes on with wrong weights and a note in its log.
"""

from collections.abc import Iterator, Sequence

from moe_jax.checkpoints.encoders import LAYOUTS
from moe_jax.checkpoints.methods import Written, groups_of
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.checkpoints.targets import COMPRESSED, FP8, MXFP4


def of_new_method(base: Checkpoint, written: Sequence[Written], method: str) -> Iterator[str]:
    quantized = [it for it in written if it.change.held.scheme]
    routed = [it for it in quantized if it.change.entry.is_routed]
    for change, target in quantized:
        array = change.held.value
        if not change.entry.is_routed and target.entry.patterns != change.entry.patterns:
            yield "it joins the shared expert's gate and up (shared=False leaves them in floats)"
        # A block of fp8 may be larger than its matrix.
        sides = zip(array.matrix_shape, array.block, strict=True)
        if any(n % side and (n > side or array.is_packed) for n, side in sides):
            yield "it needs blocks and groups that divide the matrices"
    if not routed or method == MXFP4:
        return
    if any(target.entry.is_stacked for _, target in routed):
        yield "it reads this family's stacks of fp8 experts only on a GPU that has fp8"
    elif base.family.modules.one_by_one is None or (method == FP8 and base.family.transposed):
        yield f"it reads no {routed[0].change.held.scheme} experts in this family"
    if method == COMPRESSED:
        yield from _of_compressed_tensors(base, quantized, routed)


def of_floats(base: Checkpoint, floats: Sequence[Written]) -> Iterator[str]:
    """Where the base's method stays, and these entries leave it."""
    schemes = {it.encoding.scheme for it, _ in floats if it.encoding and it.entry.is_routed}
    if base.quantization.method == COMPRESSED and any(
        LAYOUTS.get(it or "") != "bytes" for it in schemes
    ):
        yield "it reads no experts in floats where the config has packed ones"


def _of_compressed_tensors(
    base: Checkpoint, quantized: Sequence[Written], routed: Sequence[Written]
) -> Iterator[str]:
    first, *others = set(groups_of(quantized))
    if others:
        yield "it reads all experts in one scheme"
    if first.has_zero_points:
        yield "it reads no experts with zero points"
    is_partial = len(
        {(change.number, change.name) for change, _ in routed if change.number < len(base.kinds)}
    ) < 2 * len(base.moe_layers)
    if is_partial and (LAYOUTS[first.scheme] != "bytes" or base.family.transposed):
        yield "it reads no experts in floats beside these (give all MoE layers, or use fp8_block)"
