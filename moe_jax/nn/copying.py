"""Copies of a layer in which some of the state is replaced."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.experts import Experts, scheme_of
from moe_jax.lora import FACTORS
from moe_jax.nn.routed import PLACEMENT, RoutedExperts, shardings_by_name
from moe_jax.nn.shared import SharedExpert
from moe_jax.nn.state import part_of
from moe_jax.nn.variables import PreparedWeights, RouterState, make_variable
from moe_jax.quant.trained import FP8_BACKWARD
from moe_jax.quantization import in_stored_form
from moe_jax.routing.sharding import splits_of
from moe_jax.runner.two_way import two_way

Layer = TypeVar("Layer", bound=nnx.Module)

MATRICES = ("w13", "w2", "shared_w13", "shared_w2")
# The entries that `prepared` fills, each with the parameter that it is a cast of.
CASTS = {f"{name}_cast": name for name in MATRICES}
# The entries that `with_lora` fills: the routed experts' and the shared expert's.
LORA_PREFIXES = ("lora_", "shared_lora_")
LORA = tuple(prefix + name for prefix in LORA_PREFIXES for name in FACTORS)


def with_entries(
    original: Layer, entries: dict[str, Any], shardings: dict[str, Any] | None = None
) -> Layer:
    """A copy with these values in its state. Any other casts are dropped.

    On a mesh, an entry that is not the routed experts' lies as `shardings` says, or whole.
    """
    layer: Any = nnx.clone(original)
    routed = {name: entries.get(name, old) for name, old in vars(layer.experts).items()}
    places = shardings_by_name(Experts(**routed), layer.parallelism) | (shardings or {})
    casts = {name: entries.get(f"{name}_cast", old) for name, old in routed.items()}
    of_casts = shardings_by_name(Experts(**casts), layer.parallelism)
    places |= {f"{name}_cast": sharding for name, sharding in of_casts.items()}
    for name, value in (dict.fromkeys(CASTS) | entries).items():
        if value is None:
            setattr(layer, name, nnx.static(None))
            continue
        is_fixed = name in PLACEMENT or isinstance(getattr(layer, name), RouterState)
        trained = nnx.LoRAParam if name in LORA else nnx.Param
        kind = PreparedWeights if name in CASTS else RouterState if is_fixed else trained
        sharding = places.get(name)
        setattr(layer, name, nnx.data(make_variable(kind, value, layer.parallelism, sharding)))
    return layer


def quantized_entries(layer: Any, scheme: str, shared: bool, **options: Any) -> dict[str, Any]:
    matrices = part_of(layer, RoutedExperts).quantized(scheme, **options)
    if shared and layer.shared_w13 is not None:
        matrices |= part_of(layer, SharedExpert).quantized(scheme, **options)
    return matrices


def casts_of(layer: Any) -> dict[str, Any]:
    """The experts' matrices in the layer's scheme, or their float32 ones in its 16-bit dtype."""
    if layer.scheme is not None:
        codes = _codes_of(jax.lax.stop_gradient(layer))
        return {f"{name}_cast": matrices for name, matrices in codes.items()}
    variables = {name: getattr(layer, parameter) for name, parameter in CASTS.items()}
    values = {name: it.get_value() for name, it in variables.items() if it is not None}
    wide = {
        name: it for name, it in values.items() if not scheme_of(it) and it.dtype == jnp.float32
    }
    if wide and layer.dtype is None:
        raise ValueError(
            "prepared() casts the experts to the layer's dtype, and this layer has none. "
            "Make it with one, such as dtype=jnp.bfloat16."
        )
    if not wide or jnp.dtype(layer.dtype).itemsize != 2:
        return {}
    return {name: jax.lax.stop_gradient(it).astype(layer.dtype) for name, it in wide.items()}


def _codes_of(layer: Any) -> dict[str, Any]:
    """In fp8, with their transposes; but those of split codes are made by the device, in a call."""
    experts, scheme = layer.experts, layer.scheme
    has_transposes = scheme in FP8_BACKWARD and layer.parallelism is None and not experts.scheme
    if not has_transposes or any(map(any, map(splits_of, (experts.w13, experts.w2)))):
        return quantized_entries(layer, scheme, shared=True)
    floats = vars(in_stored_form(experts))
    codes = {name: two_way(floats[name], scheme, layer.backend) for name in ("w13", "w2")}
    shared = {} if layer.shared_w13 is None else part_of(layer, SharedExpert).quantized(scheme)
    return codes | shared
