"""LoRA's term in a GEMM: a few more K steps on the same accumulator.

They run over the inputs of all adapters. Where each part has inputs of its own, its columns have
zeros for the other's.
"""

import triton
import triton.language as tl

from moe_jax.backends.triton.schedule import inside, tile_columns


@triton.jit
def add_low_rank(
    acc: tl.tensor,
    inputs: tl.tensor,  # [n, A, own, r]
    factor: tl.tensor,  # [A, E, parts, N, r]
    rows: tl.tensor,
    is_live: tl.tensor,
    group: tl.tensor,
    across: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    ranks: tl.constexpr = spec.ranks
    matrices, features, exists = tile_columns(group, across, spec)
    parts = tl.arange(0, spec.tiles.columns) // spec.width
    row_starts = inputs + rows.to(tl.int64) * ranks.total
    for start in range(0, ranks.total, ranks.step):
        index = start + tl.arange(0, ranks.step)
        is_input = inside(index, ranks.total, ranks.step)
        is_real = is_input[:, None] & exists[None, :]
        if ranks.own > 1:
            is_real &= (index // ranks.rank % ranks.own)[:, None] == parts[None, :]
        earlier = index // (ranks.own * ranks.rank) * (spec.groups * spec.parts)
        lines = (earlier[:, None] + matrices[None, :]) * spec.features + features[None, :]
        places = lines * ranks.rank + (index % ranks.rank)[:, None]
        right = tl.load(factor + places, mask=is_real, other=0.0)
        is_read = is_live[:, None] & is_input[None, :]
        left = tl.load(row_starts[:, None] + index[None, :], mask=is_read, other=0.0)
        acc = tl.dot(left, right, acc, input_precision=ranks.precision)
    return acc
