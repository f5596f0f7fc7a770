"""A layer from a checkpoint's files, and its factors from those of adapters."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype

from moe_jax.checkpoints.adapters import read_adapter
from moe_jax.checkpoints.layer import read_layer
from moe_jax.lora import FACTORS, Adapters, LoRA
from moe_jax.nn import batch_invariance, checks
from moe_jax.nn.adapters import first_adapters, with_adapters
from moe_jax.nn.copying import Layer, with_entries
from moe_jax.nn.mesh import Parallelism
from moe_jax.quant.array import QuantizedArray

Source = str | os.PathLike[str]  # A folder or a Hub id.


def load_layer(
    cls: type[Layer],
    source: Source,
    number: int,
    revision: str | None,
    adapter: Source | Sequence[Source] | None,
    param_dtype: Dtype | None,
    on_mesh: Parallelism | None,
    batch_invariant: bool,
    **settings: Any,
) -> Layer:
    """`MoE.from_pretrained`. The `settings` are the layer's dtype, backend and tiles."""
    checks.check_call_settings(**settings)
    if param_dtype is not None:
        checks.check_float_dtype("param_dtype", param_dtype)
    _check_adapter(adapter)
    held = settings["dtype"] if param_dtype is None else param_dtype
    spec, arrays = read_layer(source, number, held, on_mesh.read if on_mesh else None, revision)
    weights = (arrays[name] for name in ("w13", "w2", "router"))
    typical = next(array for array in weights if not isinstance(array, QuantizedArray))
    settings |= vars(spec) | {"param_dtype": typical.dtype if held is None else jnp.dtype(held)}
    module: Any = nnx.eval_shape(lambda: cls(**settings | {"rngs": nnx.Rngs(0)}))
    module.parallelism, module.batch_invariant = on_mesh, batch_invariant
    batch_invariance.check_settings(module)
    layer = with_entries(module, arrays)
    if adapter is None:
        return layer
    adapters = _read_adapters(
        layer, adapter, lambda it: read_adapter(it, source, number, spec, revision)
    )
    if param_dtype is not None:
        adapters = jax.tree.map(lambda factor: factor.astype(param_dtype), adapters)
    return with_adapters(layer, adapters)


def stacked(loras: Sequence[LoRA | None]) -> LoRA | None:
    """Several as one with a leading axis. Zeros fill the lower ranks, and stand in for a None."""
    given = {index: lora for index, lora in enumerate(loras) if lora is not None}
    if not given:
        return None
    scales = {lora.scale for lora in given.values()}

    def stack(name: str) -> Any:
        factors = {index: np.asarray(getattr(lora, name)) for index, lora in given.items()}
        if len(scales) > 1 and name.endswith("_b"):
            factors = {i: it.astype(np.float32) * given[i].scale for i, it in factors.items()}
        if len({it.ndim for it in factors.values()}) > 1:  # Some have an a each for gate and up.
            factors = {
                i: it if it.ndim == 4 else np.stack([it] * 2, 1) for i, it in factors.items()
            }
        dtypes = {it.dtype for it in factors.values()}
        shape = np.max([it.shape for it in factors.values()], axis=0)
        out = np.zeros((len(loras), *shape), dtypes.pop() if len(dtypes) == 1 else np.float32)
        for index, factor in factors.items():
            out[index][tuple(map(slice, factor.shape))] = factor
        return out

    up_a, up_b, down_a, down_b = map(stack, FACTORS)
    return LoRA(up_a, up_b, down_a, down_b, scales.pop() if len(scales) == 1 else 1)


def _read_adapters(
    layer: Any, adapter: Source | Sequence[Source], read: Callable[[Source], Adapters]
) -> Adapters:
    if isinstance(adapter, str | os.PathLike):
        return read(adapter)
    each = list(map(read, adapter))
    if any(adapters := Adapters(*map(stacked, zip(*each, strict=True)))):
        return adapters
    # None of them adapts this layer, which must take the model's `adapter_ids` all the same.
    shapes = jax.eval_shape(lambda: first_adapters(layer, 1, None, len(each), "f4", nnx.Rngs(0)))
    return Adapters(jax.tree.map(lambda it: np.zeros(it.shape, it.dtype), shapes.routed), None)


def _check_adapter(adapter: Any) -> None:
    many = adapter if isinstance(adapter, list | tuple) else [adapter]
    if adapter is not None and not (many and all(isinstance(it, str | os.PathLike) for it in many)):
        raise TypeError(
            f"adapter={adapter!r} must be a folder or a Hub id, or a list of at least one of those."
        )
