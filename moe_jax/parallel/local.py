"""A rank's own experts, run on a dispatch output of any format."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import ActivationLike, as_activation
from moe_jax.backends.base import Load, Options
from moe_jax.experts import Experts, check_experts, members_of, scheme_of
from moe_jax.lora import LoRA, check_lora, checked_adapter_ids
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle, RoundHandle
from moe_jax.parallel.rows import row_tokens, spread, sum_rows
from moe_jax.plan import take_rows
from moe_jax.quant.rows import QuantizedRows
from moe_jax.quant.schemes import BLOCK_SIDE
from moe_jax.routing.record import Routing, checked_ids, is_routed
from moe_jax.runner.fused import fused_moe, on_inbox
from moe_jax.runner.passes import Inputs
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
    scheme: str | None = None,
    lora: LoRA | None = None,
    adapter_ids: Int[Array, " T"] | None = None,
) -> CombineInput:
    """Answer a dispatch with this rank's L experts. The options are those of `fused_moe`.

    Args:
        lora: the factors of these L experts.
        adapter_ids: those of the T tokens that this rank sent. They follow the tokens from here,
            so all ranks must give them alike.
    """
    handle, activation = dispatched.handle, as_activation(activation)
    check_experts(experts)
    if (count := experts.w2.shape[0]) != handle.local_experts:
        raise ValueError(
            f"There are {count} experts here, but each of {handle.ranks} ranks owns "
            f"{handle.local_experts} of the {handle.num_experts}. Pass only this rank's."
        )
    check_lora(lora, experts, gated=activation.gated)
    sent: Any = jax.ShapeDtypeStruct((len(handle.routing.ids), dispatched.rows.shape[-1]), float)
    adapter_ids = checked_adapter_ids(sent, lora, adapter_ids)
    if lora is not None and adapter_ids is not None:
        adapter_ids = _arrived(adapter_ids, len(lora.down_a), handle, dispatched.rows.dtype)

    def run(rows: Array, routing: Routing, adapter_ids: Array | None, combine: bool) -> Array:
        return fused_moe(
            rows,
            routing,
            experts,
            activation=activation,
            weight_on_input=handle.weight_on_input,
            combine=combine or routing.ids.shape[1] == 1,
            fuse=fuse,
            backend=backend,
            tiles=tiles,
            scheme=scheme,
            lora=lora,
            adapter_ids=adapter_ids,
        )

    shape = (*dispatched._answer_axes(combine), dispatched.rows.shape[-1])
    rows, routing = dispatched.rows.reshape(-1, shape[-1]), dispatched.local_routing()
    answers = None
    if fuse and scheme is None:
        options = Options(activation, handle.weight_on_input, combine, _load(dispatched, routing))
        inputs = Inputs(rows, routing, experts, lora, adapter_ids, _rounded(dispatched, experts))
        answers = on_inbox(inputs, options, backend, tiles)
    if answers is None:
        answers = _by_copies(
            run, dispatched, Inputs(rows, routing, experts, lora, adapter_ids), combine
        )
    return dispatched.reply(answers.reshape(shape), combine=combine)


def _load(dispatched: DispatchOutput, routing: Routing) -> Load:
    most = min(dispatched.most_slots, routing.ids.size)
    # A caller's own code may come between the dispatch and here, and see every row's gradient.
    clears = dispatched._reads_unused_answers or not isinstance(dispatched.handle, RoundHandle)
    return Load(most, min(most, dispatched._usual_slots), clears)


def _rounded(dispatched: DispatchOutput, experts: Experts) -> QuantizedRows | None:
    """The rows as they travelled, if that is just how these experts would round them."""
    fp8, w13 = dispatched.fp8, members_of(experts.w13)[0]
    # A caller may have replaced the rows.
    if (
        fp8 is None
        or not isinstance(dispatched.handle, RoundHandle)
        or scheme_of(w13) != "fp8_block"
    ):
        return None
    is_alike = fp8.values.ndim == 2 and fp8.values.shape[1] == BLOCK_SIDE * fp8.scales.shape[1]
    is_dynamic = w13.input_scale is None and w13.block[1] == BLOCK_SIDE
    return fp8 if is_alike and is_dynamic and fp8.values.dtype == w13.data.dtype else None


def _arrived(
    adapter_ids: Int[Array, " T"], adapters: int, handle: Handle, dtype: jnp.dtype
) -> Int[Array, " rows"]:
    """Each row's adapter. The ids travel as rows of bits, which no dispatcher's rounding spoils."""
    places = jnp.arange(adapters.bit_length(), dtype=jnp.int32)[None]
    bits = checked_ids(adapter_ids, adapters)[:, None] >> places & 1
    rows = handle.dispatcher.redispatch(bits.astype(dtype), handle).rows
    if rows.shape[-1] != places.size:
        raise ValueError(
            f"{handle.dispatcher} cannot carry adapter_ids: given rows of width {places.size}, its "
            f"redispatch delivers {rows.shape}. Use another dispatcher, or one adapter a call."
        )
    return jnp.where(rows.reshape(-1, places.size) > 0.5, 1 << places, 0).sum(1, dtype=jnp.int32)


def _by_copies(
    run: Callable[[Array, Routing, Array | None, bool], Array],
    dispatched: DispatchOutput,
    inputs: Inputs,
    combine: bool,
) -> Float[Array, "rows *k H"]:
    """For a backend that knows nothing of inboxes: its scratch follows the slots it is shown."""
    rows, routing, adapter_ids = inputs.x, inputs.routing, inputs.adapter_ids
    size = dispatched.most_slots
    used = is_routed(routing.ids, dispatched.handle.local_experts)
    if size >= used.size:
        answers = run(rows, routing, adapter_ids, combine)
        if not dispatched.handle.dirties_gradients:
            return answers
        return jnp.where(used.any(1)[:, None], answers.reshape(len(rows), -1), 0)

    slot_rows = jnp.where(used, jnp.cumsum(used, dtype=jnp.int32).reshape(used.shape) - 1, size)
    row_slots = row_tokens(slot_rows.reshape(-1, 1), size)[:, None]
    ids = jnp.where(row_slots < used.size, take_rows(routing.ids.ravel(), row_slots), -1)
    packed = Routing(ids, take_rows(routing.weights.ravel(), row_slots))
    if adapter_ids is not None:
        adapter_ids = adapter_ids.at[row_slots[:, 0] // used.shape[1]].get(mode="clip")
    answers = run(spread(rows, slot_rows, size), packed, adapter_ids, True)
    if used.shape[1] == 1 and not dispatched._reads_unused_answers:
        return spread(answers, row_slots, len(rows))
    return sum_rows(answers, slot_rows) if combine else take_rows(answers, slot_rows)
