"""The weights of a layer's experts, and the shapes they may come in."""

import dataclasses
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.exporting import register_record
from moe_jax.quant.array import ActivationOrderedArray, QuantizedArray, with_parts
from moe_jax.quant.sharding import BIAS, reshape_rows

Matrices = Array | QuantizedArray
Operand = TypeVar("Operand", bound=Matrices)


@register_record
@dataclasses.dataclass(frozen=True)
class Experts:
    """E two-layer MLPs, each matrix stored as [outputs, inputs].

    w13 and w2 are each an array or a `QuantizedArray`. If their schemes differ, the two products
    run as separate stages.

    Attributes:
        w13: [E, 2, I, H], gate then up; [E, 2I, H] is taken too. [E, I, H] if not gated.
        w2: [E, H, I].
        b13: None, or w13's shape without the last axis.
        b2: None, or [E, H].
    """

    w13: Matrices
    w2: Matrices
    b13: Float[Array, "E *parts I"] | None = None
    b2: Float[Array, "E H"] | None = None

    @property
    def scheme(self) -> str | None:
        """How the matrices are quantised, if they are. Of two schemes, it is w13's."""
        return scheme_of(self.w13) or scheme_of(self.w2)


def is_mixed(experts: Experts) -> bool:
    """Whether w13 and w2 differ in scheme, which fused kernels do not allow for."""
    return scheme_of(experts.w13) != scheme_of(experts.w2)


def is_activation_ordered(experts: Experts) -> bool:
    """Whether a matrix's groups are scattered over its columns, which no kernel reads."""
    return any(isinstance(m, ActivationOrderedArray) for m in (experts.w13, experts.w2))


def scheme_of(matrices: Matrices) -> str | None:
    return matrices.scheme if isinstance(matrices, QuantizedArray) else None


def as_dense(matrices: Matrices, dtype: jnp.dtype) -> Array:
    if isinstance(matrices, QuantizedArray):
        return matrices.to_dense(dtype)
    return matrices.astype(dtype)


def without_bare_fp8(array: Operand) -> Operand:
    """An array of 8-bit floats as bfloat16, which holds each exactly; anything else as it is.

    JAX promotes fp8 to nothing, and the loops over experts, which move it as bytes, would lose its
    gradient.
    """
    if isinstance(array, QuantizedArray) or is_plain_float(array.dtype):
        return array
    return cast(Operand, array.astype(jnp.bfloat16))


def in_parts(experts: Experts, *, gated: bool) -> Experts:
    """The experts with w13 as [E, parts, I, H] and b13 as [E, parts, I].

    There are two parts, gate and up, or one if not gated. Backends see only this form.
    """
    count, hidden, inner = experts.w2.shape
    form = (count, 2 if gated else 1, inner)
    b13 = None if experts.b13 is None else reshape_rows(experts.b13, form, BIAS)
    if isinstance(experts.w13, QuantizedArray):
        return dataclasses.replace(experts, w13=with_parts(experts.w13, form[1]), b13=b13)
    return dataclasses.replace(experts, w13=reshape_rows(experts.w13, (*form, hidden)), b13=b13)


def cast_matrices(experts: Experts, dtype: jnp.dtype) -> Experts:
    """Quantised matrices are frozen instead. Biases are added in float32, so they stay."""

    def cast_one(matrices: Matrices) -> Matrices:
        return jax.lax.stop_gradient(matrices) if scheme_of(matrices) else as_dense(matrices, dtype)

    return dataclasses.replace(experts, w13=cast_one(experts.w13), w2=cast_one(experts.w2))


def check_experts(experts: Experts) -> None:
    """Raise unless it is an `Experts` of arrays, or of their shapes and dtypes."""
    if not isinstance(experts, Experts):
        hint = " A layer has them as `.experts`." if hasattr(experts, "experts") else ""
        raise TypeError(f"experts must be an Experts(w13, w2), not {type(experts).__name__}.{hint}")
    for name, array in vars(experts).items():
        if not hasattr(array, "shape") and (array is not None or name in ("w13", "w2")):
            raise TypeError(f"The experts' {name} must be an array, not {type(array).__name__}.")


def check_fit(x: Float[Array, "... H"], experts: Experts, *, gated: bool) -> None:
    """Raise unless the experts' arrays agree with each other and with x."""
    check_experts(experts)
    for name, array in {"x": x, **vars(experts)}.items():
        if array is not None and not scheme_of(array) and not is_plain_float(array.dtype):
            raise TypeError(f"{name} is {array.dtype}; it must be a float of 16 bits or more.")
    if experts.w2.ndim != 3 or 0 in experts.w2.shape:
        raise ValueError(f"w2 has shape {experts.w2.shape}; it must be a non-empty [E, H, I].")

    count, hidden, inner = experts.w2.shape
    parts = 2 if gated else 1
    forms: list[tuple[int, ...]] = [(count, parts, inner), (count, parts * inner)]
    allowed: dict[str, list[tuple[int, ...]]] = {
        "w13": [(*form, hidden) for form in forms],
        "b13": forms,
        "b2": [(count, hidden)],
    }
    for name, shapes in allowed.items():
        array = getattr(experts, name)
        if array is not None and array.shape not in shapes:
            raise ValueError(
                f"{name} has shape {array.shape}, but w2 [E, H, I] = {experts.w2.shape} and an "
                f"activation with gated={gated} need {' or '.join(map(str, shapes))}."
            )
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"x has shape {x.shape}, but the experts need [..., {hidden}].")


def is_plain_float(dtype: DTypeLike) -> bool:
    """An 8-bit float means nothing without its scales, so it is refused and not cast."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize >= 2
