"""LoRA in the fused passes. Only arrays as narrow as the rank are written for its sake.

For each GEMM out = in·wᵀ, with the factors a and b and the scale s:

    forward     t = s·in·aᵀ        out += t·bᵀ
    dgrad       u = s·dout·b       din += u·a
    wgrad       da = uᵀ·in         db = doutᵀ·t

Several adapters are one of their summed rank, and a row's t and u are zero in the others' columns.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.abilities import LowRank, LowRankSteps, Shrink
from moe_jax.backends.base import Order
from moe_jax.lora import LoRA, Update, count_adapters, updates_of
from moe_jax.plan import take_rows
from moe_jax.runner.varying import vary_alike

# Every row pays for every adapter, so past this sum of ranks the unfused path is the cheaper.
MOST_RANKS = 512


def padded_rank(rank: int, adapters: int | None) -> int:
    return rank + -rank % 8 if adapters in (None, 1) else max(8, 1 << (rank - 1).bit_length())


def as_steps_take(lora: LoRA) -> LoRA:
    """The same update, with an axis of adapters and its ranks padded with zeros."""
    adapters = count_adapters(lora)

    def padded(factor: Array, axis: int) -> Array:
        widths, rank = [(0, 0)] * factor.ndim, factor.shape[axis]
        widths[axis] = (0, padded_rank(rank, adapters) - rank)
        return jnp.pad(factor, widths)[(None,) * (adapters is None)]

    up, down = ((padded(a, -2), padded(b, -1)) for a, b in _pairs(lora))
    return LoRA(*up, *down, lora.scale)


class Adapter(NamedTuple):
    """One call's LoRA, `as_steps_take` it, on the call's sorted rows."""

    steps: LowRankSteps
    order: Order
    lora: LoRA
    adapter_ids: Int[Array, " T"] | None

    def forward(self, gemm: int, source: Any, matrices: Any, keep: bool) -> LowRank:
        """The term of the first GEMM, 0, whose source is x; or of the second.

        If all rows take one adapter and t is not to be kept, that GEMM may compute it in passing.
        """
        (a, b), ids = _pairs(self.lora)[gemm], self.adapter_ids
        a, b = a.reshape(*a.shape[:2], -1, a.shape[-1]), b.reshape(*b.shape[:2], -1, *b.shape[-2:])
        own, may_defer = a.shape[2] // b.shape[-1], not keep and (ids is None or len(ids) == 1)
        if may_defer and self.steps.shrinks_in_gemm(self.order, matrices, a, own):
            return LowRank(Shrink(a, self.lora.scale, ids), b)
        t = self._shrink(source, a, is_sorted=gemm == 1)
        return LowRank(t.reshape(*t.shape[:2], own, -1), b)

    def dgrad(self, gemm: int, dout: Float[Array, "_ N"]) -> LowRank:
        """The term of that GEMM's dgrad. `dout` is dh for the first, and dY for the second."""
        a, b = _updates(self.lora)[gemm]
        u = self._shrink(dout, b.mT, is_sorted=gemm == 0)
        return LowRank(u[:, :, None], a.mT[:, :, None])

    def wgrad(self, ts: Any, us: Any, x: Array, dh: Array, scaled: Array, dy: Array) -> LoRA:
        """The factors' gradients. The second GEMM's t must have any routing weight in it."""

        def outer(narrow: Array, wide: Array, is_sorted: bool) -> Float[Array, "A E r _"]:
            rows = narrow.reshape(len(narrow), -1)
            if is_sorted:
                total = self.steps.sorted_outer(rows, wide, self.order)
            else:
                total = self.steps.outer(rows, wide, self.order, transpose=False)
            return total.reshape(len(total), narrow.shape[1], -1, total.shape[-1]).swapaxes(0, 1)

        up = Update(outer(us[0], x, is_sorted=False), outer(ts[0], dh, is_sorted=True).mT)
        down = Update(outer(us[1], scaled, is_sorted=True), outer(ts[1], dy, is_sorted=False).mT)
        # In a `shard_map`, a kernel's results are not typed as varying, and cotangents must be.
        lora, cotangents = vary_alike((self.lora, (up, down)))
        return jax.vjp(_updates, lora)[1](cotangents)[0]

    def _shrink(
        self, source: Any, factor: Float[Array, "A E r K"], is_sorted: bool
    ) -> Float[Array, "n A r"]:
        out = self.steps.shrink(source, self.order, factor, self.lora.scale, is_sorted)
        out = out.reshape(len(out), len(factor), -1)
        if self.adapter_ids is None:
            return out
        tokens = self.order.row_slots // self.order.slot_rows.shape[1]
        taken = take_rows(self.adapter_ids, tokens)[:, None, None]
        return jnp.where(taken == jax.lax.broadcasted_iota(taken.dtype, out.shape, 1), out, 0)


def _pairs(lora: LoRA) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    return (lora.up_a, lora.up_b), (lora.down_a, lora.down_b)


_updates = jax.vmap(updates_of)
