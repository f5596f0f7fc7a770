"""The layer's LoRA factors: drawing, holding, moving and merging them."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation
from moe_jax.device import device_of
from moe_jax.experts import Experts, sizes_of
from moe_jax.lora import (
    FACTORS,
    Adapters,
    LoRA,
    check_lora,
    checked_adapter_ids,
    count_adapters,
    factors_of,
)
from moe_jax.nn import batch_invariance, checks
from moe_jax.nn.copying import LORA_PREFIXES, Layer, with_entries
from moe_jax.nn.initializers import matrices
from moe_jax.nn.routed import RoutedExperts
from moe_jax.nn.shared import SharedExpert
from moe_jax.nn.state import part_of
from moe_jax.quant.sharding import keeping_splits, splits_of
from moe_jax.quantization import rounded_for_training
from moe_jax.routing.placement import Placement
from moe_jax.runner.registry import backend_named, why_lora_is_unfused

NO_ADAPTERS = Adapters(None, None)
# Uniform in ±1/√inputs, as in PEFT, so that its learning rates carry over.
_A_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def adapters_of(layer: Any) -> Adapters:
    def held(prefix: str) -> LoRA | None:
        variables = [getattr(layer, prefix + name) for name in FACTORS]
        if variables[0] is None:
            return None
        up_a, up_b, down_a, down_b = (variable.get_value() for variable in variables)
        return LoRA(up_a, up_b, down_a, down_b, getattr(layer, f"{prefix}scale"))

    routed, shared = map(held, LORA_PREFIXES)
    if shared is not None:  # The state has no axis for its one expert.
        axis = shared.down_a.ndim - 2
        shared = jax.tree.map(lambda factor: jnp.expand_dims(factor, axis), shared)
    return Adapters(routed, shared)


def with_adapters(original: Layer, adapters: Adapters) -> Layer:
    """A copy that holds these factors and no others, each on its devices."""
    routed, shared = adapters
    for lora, (experts, activation) in zip(adapters, mlps_of(original), strict=False):
        check_lora(lora, experts, gated=activation.gated)
    if shared is not None:
        axis = shared.down_a.ndim - 3
        shared = jax.tree.map(lambda factor: factor.squeeze(axis), shared)
    on_mesh, places = part_of(original, RoutedExperts).parallelism, None
    if on_mesh is not None and routed is not None:
        places = on_mesh.lora_shardings(routed, mlps_of(original)[0][0])
    layer = with_entries(original, _entries(routed, shared), _entries(places, None))
    for prefix, lora in zip(LORA_PREFIXES, adapters, strict=True):
        setattr(layer, f"{prefix}scale", None if lora is None else lora.scale)
    return layer


def mlps_of(layer: Any) -> list[tuple[Experts, Activation]]:
    """The routed experts and any shared one, each with its activation."""
    routed, shared = part_of(layer, RoutedExperts), part_of(layer, SharedExpert)
    parts = [routed] if shared.shared_w13 is None else (routed, shared)
    return [(part.experts, part.nonlinearity) for part in parts]


def first_adapters(
    layer: Any, rank: int, alpha: float | None, count: int | None, dtype: Dtype, rngs: nnx.Rngs
) -> Adapters:
    """Random a's and b's of zeros. The copies of a redundant expert start alike."""
    checks.check_sizes(1, rank=rank, adapters=1 if count is None else count)
    checks.check_numbers(0, alpha=rank if alpha is None else alpha)
    checks.check_float_dtype("param_dtype", dtype)
    checks.check_rngs(rngs)
    if any(adapters_of(layer)):
        raise ValueError(
            "The layer has LoRA factors already. merged() adds them to the experts, and "
            "with_adapter(None) drops them."
        )

    def draw(experts: Experts, activation: Activation, *, is_shared: bool) -> LoRA:
        (_, hidden, inner), parts = sizes_of(experts), (2,) * activation.gated
        stack = (*(() if count is None else (count,)), 1 if is_shared else layer.num_experts)
        # As PEFT has them: one a for the stacked gate and up, but one each for a plain MLP's.
        shapes = (*stack, *parts * is_shared, rank, hidden), (*stack, rank, inner)
        up_a, down_a = (matrices(_A_INIT, rngs.params(), shape, dtype, None) for shape in shapes)
        up_b = jnp.zeros((*stack, *parts, inner, rank), dtype)
        down_b = jnp.zeros((*stack, hidden, rank), dtype)
        return LoRA(up_a, up_b, down_a, down_b, 1 if alpha is None else alpha / rank)

    routed, *shared = (draw(*mlp, is_shared=i == 1) for i, mlp in enumerate(mlps_of(layer)))
    if (placement := layer.placement) is not None:
        take = functools.partial(jnp.take, indices=placement.physical_to_logical)
        routed = jax.tree.map(functools.partial(take, axis=int(count is not None)), routed)
    return Adapters(routed, shared[0] if shared else None)


def one_adapter(layer: Any, index: int | None) -> Adapters:
    if index is None:
        return NO_ADAPTERS
    checks.check_sizes(0, index=index)
    adapters = adapters_of(layer)
    if index >= (count := _count(adapters) or 0):
        raise ValueError(
            f"index={index} is not among the {count} adapters that the layer holds for adapter_ids."
        )
    return jax.tree.map(lambda factor: factor[index], adapters)


def with_placement(original: Layer, placement: Placement | None) -> Layer:
    """A copy in which the routed experts and their factors have moved together."""
    routed, (lora, shared) = part_of(original, RoutedExperts), adapters_of(original)
    layer = with_entries(original, routed.moved(placement))
    if lora is None:
        return layer
    swap = functools.partial(jnp.swapaxes, axis1=0, axis2=lora.down_a.ndim - 3)  # Experts first.
    lora = jax.tree.map(swap, routed.move(jax.tree.map(swap, lora), placement))
    return with_adapters(layer, Adapters(lora, shared))


def merged(original: Layer, dtype: Dtype) -> Layer:
    """A copy without factors. Quantised matrices that had some become floats of `dtype`."""
    adapters, entries = adapters_of(original), {}
    if (count := _count(adapters)) is not None:
        raise ValueError(
            f"The layer holds {count} adapters, and only one can be merged: "
            "call with_adapter(index).merged()."
        )
    parts: Any = part_of(original, RoutedExperts), part_of(original, SharedExpert)
    for prefix, part, lora in zip(("", "shared_"), parts, adapters, strict=True):
        if lora is None:
            continue
        if floats := part.dequantized(dtype):
            warnings.warn(
                f"merged() turns the {part.experts.scheme} experts into {jnp.dtype(dtype)}. "
                "quantized() rounds them again, which may lose much of a small update.",
                stacklevel=3,
            )
        for name, a, b in [("w13", lora.up_a, lora.up_b), ("w2", lora.down_a, lora.down_b)]:
            w = floats.get(prefix + name, getattr(part, prefix + name))
            add = functools.partial(_with_update, scale=lora.scale)
            entries[prefix + name] = keeping_splits(add, (w, a, b), splits_of(w))
    return with_adapters(with_entries(original, entries), NO_ADAPTERS)


def checked_ids(
    adapters: Adapters, x: Float[Array, "... H"], adapter_ids: Any
) -> Int[Array, "..."] | None:
    return checked_adapter_ids(x, adapters.routed or adapters.shared, adapter_ids)


def check_batch_invariance(layer: Any, x: Float[Array, "... H"]) -> None:
    """`check_call` on the experts as they are run, and that the updates leave them fused."""
    rounded = functools.partial(rounded_for_training, scheme=layer.scheme)
    mlps = [(jax.eval_shape(rounded, experts), f) for experts, f in mlps_of(layer)]
    batch_invariance.check_call(layer, x, mlps)
    for lora in adapters_of(layer) if device_of(x).is_gpu else ():
        if obstacle := why_lora_is_unfused(backend_named(batch_invariance.BACKEND), lora):
            batch_invariance.refuse(
                f"XLA would combine the answers, as {obstacle}", "Pass fewer adapters"
            )


@functools.partial(jax.jit, static_argnames="scale")
def _with_update(arrays: tuple[Array, Array, Array], scale: float) -> Array:
    """w + scale·b·a, rounded once."""
    w, a, b = (array.astype(jnp.float32) for array in arrays)
    update = jnp.matmul(b, a if a.ndim == b.ndim else a[:, None], precision="highest")
    return (w + scale * update.reshape(w.shape)).astype(arrays[0].dtype)


def _count(adapters: Adapters) -> int | None:
    lora = adapters.routed or adapters.shared
    return None if lora is None else count_adapters(lora)


def _entries(*loras: LoRA | None) -> dict[str, Any]:
    return {
        prefix + name: None if lora is None else factors_of(lora)[name]
        for prefix, lora in zip(LORA_PREFIXES, loras, strict=True)
        for name in FACTORS
    }
