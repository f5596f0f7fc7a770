"""The forward and the backward pass, composed from a backend's fused steps.

The forward pass keeps x, the routing and the pre-activation h, never the [T·k, H] answers.
With dY gathered by slot and w the slot's weight, the backward pass is

    dgrad    dh, dw, a′ = hidden_gradient(dY·w2, h, w)     a′ is the activation as dw2 needs it
             dx = Σ over a token's slots of dh·w13
    wgrad    dw2 = dYᵀ·a′        dw13 = dhᵀ·x
"""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.abilities import Fp8Steps, InPlaceSteps, LowRankSteps
from moe_jax.backends.base import Combiner, Options, Order, Steps
from moe_jax.experts import Experts, is_pair
from moe_jax.lora import LoRA
from moe_jax.plan import collect, take_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.rows import QuantizedRows
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.runner.fused_lora import Adapter

_NARROWEST = 8  # The fewest columns that a step takes.


class Inputs(NamedTuple):
    x: Float[Array, "T H"]
    routing: Routing
    experts: Experts
    lora: LoRA | None = None  # `as_steps_take` it.
    adapter_ids: Int[Array, " T"] | None = None
    rounded: QuantizedRows | None = None  # x as it travelled, for `InboxSteps`.


class Saved(NamedTuple):
    order: Order
    hidden: Any  # h [parts, n, I] as `up` gave it, or None.
    shrunk: tuple[Any, ...] = ()  # With LoRA, each GEMM's t.


class Transposes(NamedTuple):
    """The matrices as `transposed` gives them."""

    w13: QuantizedArray
    w2: QuantizedArray


@dataclasses.dataclass(frozen=True)
class Sum:
    """A matrix's gradient to be: its shape and dtype, and any array that it is added to."""

    shape: tuple[int, ...]
    dtype: jnp.dtype
    so_far: Array | None

    def plus(self, term: Array) -> Array:
        term = term.reshape(self.shape).astype(self.dtype)
        return term if self.so_far is None else self.so_far + term


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def forward(
    steps: Steps, options: Options, keep_hidden: bool, inputs: Inputs
) -> tuple[Array, Saved]:
    x, routing, experts, *_ = inputs
    before, after = (routing.weights, None) if options.weight_on_input else (None, routing.weights)
    order, is_out_in = steps.sort(routing.ids, experts), experts.layout == "out_in"
    adapter = _adapter(steps, order, inputs)

    up = adapter.forward(0, x, experts.w13, keep_hidden) if adapter else None
    extras = _given(low_rank=up, rounded=inputs.rounded)
    a, hidden = steps.up(x, order, experts, options.activation, before, keep_hidden, **extras)
    down = adapter.forward(1, a, experts.w2, keep_hidden) if adapter else None
    answers = steps.project(a, order, experts.w2, experts.b2, is_out_in, **_given(low_rank=down))
    shrunk = (up.inputs, down.inputs) if up and down and keep_hidden else ()
    return _collect(steps, answers, order, after, options.combine), Saved(order, hidden, shrunk)


def backward(
    steps: Steps,
    options: Options,
    wanted: frozenset[str],
    inputs: Inputs,
    saved: Saved,
    dy: Float[Array, "T *k H"],
    sums: dict[str, Any],
    transposes: Transposes | None,
) -> dict[str, Any]:
    """The `wanted` gradients, out of x, weights, w13, w2, b13, b2 and lora. Others cost nothing.

    `sums` has a `Sum` for "w2", and one or a pair for "w13". `transposes` ask for fp8.
    """
    (x, routing, experts, *_), (order, hidden, shrunk) = inputs, saved
    source, is_in_out = dy.reshape(-1, x.shape[1]), experts.layout == "in_out"
    adapter, keep_scaled = _adapter(steps, order, inputs), bool(wanted & {"w2", "lora"})
    output_weights = None if options.weight_on_input else routing.weights

    down = adapter.dgrad(1, source) if adapter else None
    rest = hidden, routing.weights, options, keep_scaled
    if transposes:
        in_fp8 = cast(Fp8Steps, steps).fp8_hidden_gradient
        (dh, dweight, scaled), rounded = in_fp8(source, order, transposes.w2, *rest)
    else:
        extras = _given(low_rank=down, transpose=is_in_out or None)
        dh, dweight, scaled = steps.hidden_gradient(source, order, experts.w2, *rest, **extras)
    up = adapter.dgrad(0, dh) if adapter else None

    grads: dict[str, Any] = {}
    if "lora" in wanted and adapter and up and down and scaled is not None:
        ts = shrunk[0], _weighted(shrunk[1], order, output_weights)
        grads["lora"] = adapter.wgrad(ts, (up.inputs, down.inputs), x, dh, scaled, source)
    if "x" in wanted and transposes:
        rows = steps.project(rounded.rows, order, transposes.w13, None, transpose=True)
        grads["x"] = _collect(steps, rows, order, rounded.sizes, combine=True)
    elif "x" in wanted:
        w13, sides = experts.w13, (x.shape[1], -1) if is_in_out else (-1, x.shape[1])
        matrices = w13 if is_pair(w13) or experts.scheme else w13.reshape(len(w13), *sides)
        rows = steps.project(dh, order, matrices, None, transpose=is_in_out, **_given(low_rank=up))
        grads["x"] = _collect(steps, rows, order, None, combine=True)
    if "weights" in wanted:
        grads["weights"] = take_rows(dweight, order.slot_rows)
        if experts.b2 is not None and not options.weight_on_input:
            grads["weights"] += _bias_term(dy, routing, experts.b2)
    wgrad = functools.partial(_wgrad, steps, order, transposes is not None)
    if "w13" in wanted:
        grads["w13"] = wgrad(dh, x, is_in_out, sums["w13"])
    if "w2" in wanted and scaled is not None:
        grads["w2"] = wgrad(scaled, source, not is_in_out, sums["w2"])
    # A bias is the weight of an input that is always one, or w for a weighted b2.
    if "b13" in wanted and experts.b13 is not None:
        totals = steps.outer(
            dh, jnp.ones_like(x, shape=(len(x), _NARROWEST)), order, transpose=False
        )
        grads["b13"] = totals[..., 0].reshape(experts.b13.shape).astype(experts.b13.dtype)
    if "b2" in wanted and experts.b2 is not None:
        factors = _weighted(jnp.ones_like(x, shape=(len(dh), _NARROWEST)), order, output_weights)
        totals = steps.outer(factors, source, order, transpose=False)
        grads["b2"] = totals[:, 0].astype(experts.b2.dtype)
    return grads


def _adapter(steps: Steps, order: Order, inputs: Inputs) -> Adapter | None:
    if inputs.lora is None:
        return None
    return Adapter(cast(LowRankSteps, steps), order, inputs.lora, inputs.adapter_ids)


def _given(**keywords: Any) -> dict[str, Any]:
    """Those that are not None. Steps that lack an ability do not know its keyword."""
    return {name: value for name, value in keywords.items() if value is not None}


def _weighted(rows: Float[Array, "n ..."], order: Order, weights: Array | None) -> Array:
    """Each row times its slot's weight, if there are any."""
    if weights is None:
        return rows
    by_row = jnp.expand_dims(take_rows(weights.ravel(), order.row_slots), range(1, rows.ndim))
    return (rows.astype(jnp.float32) * by_row).astype(rows.dtype)


def _wgrad(
    steps: Steps, order: Order, in_fp8: bool, rows: Array, source: Array, transpose: bool, sums: Any
) -> Any:
    """`outer`, in the form of a `Sum` or of a pair of them."""
    if not isinstance(steps, InPlaceSteps):
        return sums.plus(steps.outer(rows, source, order, transpose=transpose))
    parts, structure = jax.tree.flatten(sums)
    sides = rows.shape[1] // len(parts), source.shape[1]
    shape = (len(order.bounds) - 1, *(sides[::-1] if transpose else sides))
    in_epilogue = all(part.so_far is not None for part in parts)
    outs = [
        part.so_far.reshape(shape) if in_epilogue else jax.ShapeDtypeStruct(shape, part.dtype)
        for part in parts
    ]
    wgrad = cast(Fp8Steps, steps).fp8_wgrad if in_fp8 else steps.wgrad
    pairs = zip(parts, wgrad(rows, source, order, transpose, outs), strict=True)
    totals = [out.reshape(part.shape) if in_epilogue else part.plus(out) for part, out in pairs]
    return jax.tree.unflatten(structure, totals)


def _collect(
    steps: Steps, rows: Float[Array, "n H"], order: Order, weights: Array | None, combine: bool
) -> Float[Array, "T *k H"]:
    if combine and isinstance(steps, Combiner):
        return steps.combine(rows, order, weights)
    return collect(rows, order.slot_rows, weights, combine=combine)


def _bias_term(
    dy: Float[Array, "T *k H"], routing: Routing, b2: Float[Array, "E H"]
) -> Float[Array, "T k"]:
    """⟨dY, b2[e]⟩ for each slot."""
    ids = checked_ids(routing.ids, len(b2))
    per_slot = dy.reshape(len(dy), -1, dy.shape[-1]).astype(jnp.float32)
    terms = (per_slot * b2.at[ids].get(mode="clip").astype(jnp.float32)).sum(-1)
    return jnp.where(ids < len(b2), terms, 0)
