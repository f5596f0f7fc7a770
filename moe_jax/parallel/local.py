"""A rank's own experts, run on a dispatch output of any format."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.activation import ActivationLike
from moe_jax.experts import Experts
from moe_jax.parallel.records import CombineInput, DispatchOutput
from moe_jax.parallel.rows import row_tokens, spread, sum_rows
from moe_jax.plan import take_rows
from moe_jax.routing.record import Routing, is_routed
from moe_jax.runner.fused import fused_moe
from moe_jax.runner.tuned import TileSettings


def run_experts(
    dispatched: DispatchOutput,
    experts: Experts,
    *,
    activation: ActivationLike = "silu",
    combine: bool = True,
    fuse: bool = True,
    backend: str = "auto",
    tiles: TileSettings = None,
) -> CombineInput:
    """Answer a dispatch with this rank's L experts. The options are those of `fused_moe`."""
    handle = dispatched.handle
    if (count := experts.w2.shape[0]) != handle.local_experts:
        raise ValueError(
            f"There are {count} experts here, but each of {handle.ranks} ranks owns "
            f"{handle.local_experts} of the {handle.num_experts}. Pass only this rank's."
        )

    def run(rows: Array, routing: Routing, combine: bool) -> Array:
        return fused_moe(
            rows,
            routing,
            experts,
            activation=activation,
            weight_on_input=handle.weight_on_input,
            combine=combine,
            fuse=fuse,
            backend=backend,
            tiles=tiles,
        )

    rows, routing = (
        dispatched.rows.reshape(-1, dispatched.rows.shape[-1]),
        dispatched.local_routing(),
    )
    if dispatched.most_slots >= routing.ids.size:
        answers = run(rows, routing, combine)
    else:
        # A backend's scratch follows the slots that it is shown, and most of these are empty.
        size, used = dispatched.most_slots, is_routed(routing.ids, count)
        slot_rows = jnp.where(used, jnp.cumsum(used, dtype=jnp.int32).reshape(used.shape) - 1, size)
        row_slots = row_tokens(slot_rows.reshape(-1, 1), size)[:, None]
        ids = jnp.where(row_slots < used.size, take_rows(routing.ids.ravel(), row_slots), -1)
        packed = Routing(ids, take_rows(routing.weights.ravel(), row_slots))
        answers = run(spread(rows, slot_rows, size), packed, True)
        answers = _unpack(answers, slot_rows, row_slots, dispatched, combine)
    shape = (*dispatched._answer_axes(combine), answers.shape[-1])
    return dispatched.reply(answers.reshape(shape), combine=combine)


def _unpack(
    answers: Float[Array, "size H"],
    slot_rows: Array,
    row_slots: Array,
    dispatched: DispatchOutput,
    combine: bool,
) -> Float[Array, "rows *k H"]:
    if dispatched.format == "low_latency":  # Its masked rows are never read, so need no zeros.
        return spread(answers, row_slots, len(slot_rows))
    return sum_rows(answers, slot_rows) if combine else take_rows(answers, slot_rows)
