"""`fused_moe`: the routed experts of one layer."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from moe_jax.activation import ActivationLike, as_activation
from moe_jax.backends.abilities import InboxSteps
from moe_jax.backends.base import Backend, Options
from moe_jax.backends.reference import REFERENCE, reference_layer
from moe_jax.backends.xla import XLA
from moe_jax.experts import (
    Experts,
    as_cast,
    cast_matrices,
    check_fit,
    in_parts,
    in_standard_form,
    is_mixed,
    map_matrices,
)
from moe_jax.exporting import check_static_shape
from moe_jax.lora import LoRA, check_lora, checked_adapter_ids
from moe_jax.plan import check_row_count
from moe_jax.quant.gradients import straight_through
from moe_jax.quant.rows import QuantizedRows
from moe_jax.quant.trained import FP8_BACKWARD, TrainedArray, without_master
from moe_jax.quantization import rounded_for_training
from moe_jax.routing.record import Routing, as_routing, checked_ids
from moe_jax.runner.fused_vjp import fused_layer, trains_through_codes
from moe_jax.runner.kernel_call import reverse_mode_only, warn_if_lowered_for_gpu
from moe_jax.runner.passes import Inputs
from moe_jax.runner.registry import (
    Selected,
    layer_problem,
    select,
    why_lora_is_unfused,
    why_unfused,
)
from moe_jax.runner.sharding import over_tokens
from moe_jax.runner.tuned import TileSettings, check_tiles, steps_for, usable_tiles
from moe_jax.runner.unfused import unfused_layer

_PerToken = tuple[Array, Routing, Array | None, QuantizedRows | None]  # As in `Inputs`.
_NO_FORWARD_MODE = (
    "Training in fp8 rounds the gradient on its way back, and so has no forward-mode derivatives. "
    "For those, leave out scheme= and pass dequantize(quantize(experts, scheme))."
)


def fused_moe(
    x: Float[Array, "... H"],
    routing: Routing,
    experts: Experts,
    *,
    activation: ActivationLike = "silu",
    weight_on_input: bool = False,
    combine: bool = True,
    fuse: bool = True,
    token_spec: PartitionSpec | None = None,
    backend: str = "auto",
    tiles: TileSettings = None,
    scheme: str | None = None,
    lora: LoRA | None = None,
    adapter_ids: Int[Array, "..."] | None = None,
) -> Float[Array, "... H"]:
    """Send each token through its chosen experts and sum their weighted answers.

    For a slot with expert e and weight w, the answer is

        w · (act(x·w13[e]ᵀ + b13[e])·w2[e]ᵀ + b2[e])

    Products accumulate in float32. The same call always gives the same bits.

    Args:
        x: the tokens. Their dtype is that of the computation and of the result.
        routing: ids and weights [..., k]. A slot with an id outside [0, E) adds zero.
        experts: the weights, in either layout. They are cast to x's dtype.
        activation: a name, an elementwise JAX function, or an `Activation`.
        weight_on_input: apply w before the activation instead, as Llama 4 does.
        combine: if False, leave out the sum and return [..., k, H].
        fuse: if False, run sorting, the two products and the activation as separate stages.
        token_spec: how x's leading axes are split over a mesh with automatic axes. By default
            they are split over all of those axes. Explicit axes are read from x's type.
        backend: "auto", "mosaic", "triton", "xla", "reference" or a registered name. A named
            backend that cannot do the call raises an error.
        tiles: a `Tiling` or a `Tuning`, in place of the backend's own rule for its tiles.
        scheme: computes what `quantize(experts, scheme)` would give, with gradients that pass
            straight through to the float experts. "fp8_block" and "fp8_channel" carry the
            gradient of the activations in fp8 too.
        lora: low-rank updates to w13 and w2. The factors are cast to x's dtype, and read the
            activations before any rounding to 8 bits.
        adapter_ids: which of `lora`'s A adapters each token takes. An id outside [0, A), such as
            -1, takes none.
    """
    options = Options(as_activation(activation), weight_on_input, combine)
    x, routing = jnp.asarray(x), as_routing(routing)
    check_static_shape("x", x.shape)
    check_fit(x, experts, gated=options.activation.gated)
    _check_routing(x, routing)
    check_lora(lora, experts, gated=options.activation.gated)
    adapter_ids = checked_adapter_ids(x, lora, adapter_ids)
    check_tiles(tiles, fuse=fuse)
    experts = rounded_for_training(experts, scheme)
    selected = select(backend, layer_problem(x, experts), x)
    if obstacle := _why_unfused(selected.backend, experts, options, lora):
        if tiles is not None:
            warnings.warn(f"tiles has no effect: the call is unfused, as {obstacle}.", stacklevel=2)
        fuse, tiles = False, None
    tiles = usable_tiles(tiles, selected.backend, is_named=backend != "auto")
    per_token = x, routing, adapter_ids, None
    return _run(per_token, experts, lora, options, selected, fuse, token_spec, tiles)


def on_inbox(inputs: Inputs, options: Options, backend: str, tiles: TileSettings) -> Array | None:
    """`fused_moe` with `options.load`; or None if this call cannot read an inbox in place."""
    x, routing, experts, lora, adapter_ids, rounded = inputs
    check_fit(x, experts, gated=options.activation.gated)
    _check_routing(x, routing)
    check_tiles(tiles)
    selected = select(backend, layer_problem(x, experts), x)
    is_fused = not _why_unfused(selected.backend, experts, options, lora)
    can_read = isinstance(selected.backend.steps, InboxSteps)
    if not (is_fused and can_read) or isinstance(experts.w2, TrainedArray):
        return None
    tiles = usable_tiles(tiles, selected.backend, is_named=backend != "auto")
    return _run(
        (x, routing, adapter_ids, rounded), experts, lora, options, selected, True, None, tiles
    )


def _why_unfused(
    backend: Backend, experts: Experts, options: Options, lora: LoRA | None
) -> str | None:
    if is_mixed(experts):
        return "w13 and w2 differ in scheme"
    return why_unfused(backend, options.activation) or why_lora_is_unfused(backend, lora)


# A jit of its own lets a model's like layers share one trace and one set of kernels.
@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _run(
    per_token: _PerToken,
    experts: Experts,
    lora: LoRA | None,
    options: Options,
    selected: Selected,
    fuse: bool,
    token_spec: PartitionSpec | None,
    tiles: TileSettings,
) -> Array:
    def local(per_token: _PerToken, weights: tuple[Experts, LoRA | None]) -> Array:
        (x, routing, adapter_ids, rounded), (experts, lora) = per_token, weights
        *leading, hidden = x.shape
        shape = (*leading, hidden) if options.combine else (*routing.ids.shape, hidden)
        if routing.ids.size == 0:
            return jnp.zeros_like(x, shape=shape)
        check_row_count(routing.ids.size)
        x, routing = jax.tree.map(lambda a: a.reshape(math.prod(leading), -1), (x, routing))
        inputs = Inputs(x, routing, experts, lora, jax.tree.map(jnp.ravel, adapter_ids), rounded)
        return _on_device(inputs, options, selected, fuse, tiles).reshape(shape)

    x, routing, adapter_ids, rounded = per_token
    experts = cast_matrices(experts, x.dtype)
    ids = (
        routing.ids if routing.ids.dtype == jnp.int32 else checked_ids(routing.ids, len(experts.w2))
    )
    ids = warn_if_lowered_for_gpu(ids) if selected.saw_no_gpu else ids
    routing = Routing(ids, routing.weights.astype(jnp.float32))
    if lora is not None:
        if adapter_ids is not None:
            adapter_ids = checked_ids(adapter_ids, len(lora.down_a))
        lora = jax.tree.map(lambda factor: factor.astype(x.dtype), lora)
    return over_tokens(local, (x, routing, adapter_ids, rounded), (experts, lora), token_spec)


def _on_device(
    inputs: Inputs, options: Options, selected: Selected, fuse: bool, tiles: TileSettings
) -> Array:
    """One device's tokens, on the best path that the backend has."""
    backend, gated = selected.backend, options.activation.gated
    is_trained = isinstance(inputs.experts.w2, TrainedArray)
    has_fused_slope = fuse and trains_through_codes(backend, inputs)
    if is_trained and not has_fused_slope and inputs.experts.scheme in FP8_BACKWARD:
        inputs = reverse_mode_only(inputs, _NO_FORWARD_MODE)
    (x, routing, experts), adapted = inputs[:3], (inputs.lora, inputs.adapter_ids)

    def unfused() -> Array:
        parts = in_parts(experts, gated=gated)
        return unfused_layer(selected, x, routing, parts, options, *adapted)

    if not fuse or (backend.steps is None and backend.layer is None and tiles is None):
        return unfused()
    if backend == REFERENCE:
        experts = in_standard_form(experts, gated=gated)
        return reference_layer(x, routing, experts, options, *adapted)
    if is_trained and not has_fused_slope:
        # The fused path gives the served bits, and the other the slope.
        codes = inputs._replace(experts=map_matrices(without_master, experts))
        frozen = jax.lax.stop_gradient(codes)
        return straight_through(unfused(), _on_device(frozen, options, selected, fuse, tiles))
    if (steps := steps_for(backend, tiles, inputs, options)) is not None:
        return fused_layer(steps, selected, inputs, options)
    assert backend.layer is not None
    form = in_parts if backend == XLA else in_standard_form
    return backend.layer(x, routing, form(map_matrices(as_cast, experts), gated=gated), options)


def _check_routing(x: Array, routing: Routing) -> None:
    ids, weights = routing.ids, routing.weights
    if not jnp.issubdtype(ids.dtype, jnp.integer) or not jnp.issubdtype(
        weights.dtype, jnp.floating
    ):
        raise TypeError(
            f"The routing's ids are {ids.dtype} and its weights {weights.dtype}; they must be "
            "integers and floats. The order is Routing(ids, weights)."
        )
    if ids.shape != weights.shape or ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"The routing's ids have shape {ids.shape} and its weights {weights.shape}, but x of "
            f"shape {x.shape} needs both to be [{', '.join([*map(str, x.shape[:-1]), 'k'])}]."
        )
