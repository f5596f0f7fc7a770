"""The weights of a layer's experts, and the shapes they may come in."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.exporting import register_record
from moe_jax.quant.array import ActivationOrderedArray, QuantizedArray, with_parts
from moe_jax.quant.gradients import straight_through
from moe_jax.quant.sharding import BIAS, reshape_rows
from moe_jax.quant.trained import TrainedArray, with_frozen_codes, with_master, without_master


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prepared:
    """Matrices that are trained in one dtype and multiplied in another.

    A call computes with `copy`, and its gradient goes to `master`, in that one's dtype.
    """

    master: Array
    copy: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape

    @property
    def ndim(self) -> int:
        return self.master.ndim

    @property
    def dtype(self) -> jnp.dtype:
        return self.master.dtype

    def __len__(self) -> int:
        return self.shape[0]


Matrices = Array | QuantizedArray
Operand = TypeVar("Operand", bound=Matrices)
Layout = Literal["out_in", "in_out"]


@register_record
@dataclasses.dataclass(frozen=True)
class Experts:
    """E two-layer MLPs.

    w13 and w2 are each an array or a `QuantizedArray`. If their schemes differ, the two products
    run as separate stages. Gradients come back in the form that the arrays have.

    Attributes:
        w13: gate then up, as [E, 2, I, H] or [E, 2I, H], or as a pair of [E, I, H]. [E, I, H] if
            not gated.
        w2: [E, H, I].
        b13: None, or [E, 2, I], [E, 2I] or a pair of [E, I]. [E, I] if not gated.
        b2: None, or [E, H].
        layout: "in_out" if the matrices are [inputs, outputs], as `nnx.Linear`'s are. Then w13 is
            [E, H, 2I], [E, H, 2, I] or a pair of [E, H, I], and w2 is [E, I, H].
    """

    w13: Any
    w2: Any
    b13: Any = None
    b2: Float[Array, "E H"] | None = None
    _: dataclasses.KW_ONLY
    layout: Layout = dataclasses.field(default="out_in", metadata={"static": True})

    def __post_init__(self) -> None:
        if self.layout not in get_args(Layout):
            raise ValueError(f"layout={self.layout!r} must be 'out_in' or 'in_out'.")
        if self.layout == Experts.layout:  # Programs rely on `vars` giving just the four arrays.
            del vars(self)["layout"]

    @property
    def scheme(self) -> str | None:
        """How the matrices are quantised, if they are. Of two schemes, it is w13's."""
        return scheme_of(self.w13) or scheme_of(self.w2)


def is_mixed(experts: Experts) -> bool:
    """Whether w13 and w2 differ in scheme, which fused kernels do not allow for."""
    return scheme_of(experts.w13) != scheme_of(experts.w2)


def is_activation_ordered(experts: Experts) -> bool:
    """Whether a matrix's groups are scattered over its columns, which no kernel reads."""
    return any(
        isinstance(m, ActivationOrderedArray) for m in (*members_of(experts.w13), experts.w2)
    )


def scheme_of(matrices: Any) -> str | None:
    first = members_of(matrices)[0]
    return first.scheme if isinstance(first, QuantizedArray) else None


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


def arrays_of(experts: Experts) -> dict[str, Any]:
    return {name: getattr(experts, name) for name in ("w13", "w2", "b13", "b2")}


def sizes_of(experts: Experts) -> tuple[int, int, int]:
    """E, H and I."""
    count, first, second = experts.w2.shape
    return (count, first, second) if experts.layout == "out_in" else (count, second, first)


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list)


def members_of(value: Any) -> tuple[Any, ...]:
    """Gate and up if it is a pair, and otherwise the value alone."""
    return tuple(value) if is_pair(value) else (value,)


def in_parts(experts: Experts, *, gated: bool) -> Experts:
    """The experts with an axis for the parts: gate and up, or one part if not gated.

    w13 is then [E, parts, I, H], or "in_out" [E, H, parts, I], unless it is a pair of floats.
    b13 is [E, parts, I]. No float matrix is moved.
    """
    (count, hidden, inner), parts = sizes_of(experts), 1 + gated
    w13, b13 = experts.w13, experts.b13
    if b13 is not None:
        b13 = _stacked(b13) if is_pair(b13) else reshape_rows(b13, (count, parts, inner), BIAS)
    if is_pair(w13):
        w13 = _stacked(w13) if scheme_of(w13) else tuple(w13)
    elif scheme_of(w13):
        w13 = with_parts(w13, parts)
    elif experts.layout == "out_in":
        w13 = jax.tree.map(lambda array: reshape_rows(array, (count, parts, inner, hidden)), w13)
    else:
        w13 = jax.tree.map(lambda array: _split_columns(array, parts), w13)
    return dataclasses.replace(experts, w13=w13, b13=b13)


def in_standard_form(experts: Experts, *, gated: bool) -> Experts:
    """w13 as one [E, parts, I, H] and w2 as [E, H, I], which every backend takes. This may copy."""
    experts = in_parts(map_matrices(as_cast, experts), gated=gated)
    w13, w2 = experts.w13, experts.w2
    if experts.layout == "in_out":
        w13 = jnp.stack([it.mT for it in w13], 1) if is_pair(w13) else jnp.moveaxis(w13, 1, -1)
        w2 = w2.mT
    return Experts(_stacked(w13) if is_pair(w13) else w13, w2, experts.b13, experts.b2)


def map_matrices(function: Callable[[Any], Any], experts: Experts) -> Experts:
    """Apply `function` to w2, and to w13 or each of its pair."""
    w13, w2 = jax.tree.map(function, (experts.w13, experts.w2), is_leaf=lambda it: not is_pair(it))
    return dataclasses.replace(experts, w13=w13, w2=w2)


def cast_matrices(experts: Experts, dtype: jnp.dtype) -> Experts:
    """Wider floats become `Prepared`, and quantised matrices are frozen.

    Biases are added in float32, so they stay.
    """

    def is_kept(master: Array) -> bool:
        return master.dtype == jnp.float32 and dtype.itemsize < 4

    def cast_one(matrices: Any) -> Any:
        if isinstance(matrices, TrainedArray) and not is_kept(matrices.master):
            matrices = with_master(matrices, matrices.master.astype(dtype))
        if scheme_of(matrices):
            return with_frozen_codes(matrices)
        master = matrices.master if isinstance(matrices, Prepared) else matrices
        if not is_kept(master):
            return master.astype(dtype)
        if isinstance(matrices, Prepared) and matrices.copy.dtype == dtype:
            return matrices
        return Prepared(master, jax.lax.stop_gradient(master).astype(dtype))

    return map_matrices(cast_one, experts)


def as_cast(matrices: Any) -> Matrices:
    """`Prepared` matrices as one array, whose gradient passes through the copy's dtype."""
    if not isinstance(matrices, Prepared):
        return matrices
    return straight_through(matrices.master.astype(matrices.copy.dtype), matrices.copy)


def masters_of(experts: Experts) -> Experts:
    return map_matrices(
        lambda it: it.master if isinstance(it, Prepared | TrainedArray) else it, experts
    )


def copies_of(experts: Experts) -> Experts:
    return map_matrices(
        lambda it: it.copy if isinstance(it, Prepared) else without_master(it), experts
    )


def check_experts(experts: Experts) -> None:
    """Raise unless it is an `Experts` of arrays, or of their shapes and dtypes."""
    if not isinstance(experts, Experts):
        hint = " A layer has them as `.experts`." if hasattr(experts, "experts") else ""
        raise TypeError(f"experts must be an Experts(w13, w2), not {type(experts).__name__}.{hint}")
    for name, value in arrays_of(experts).items():
        is_two = name in ("w13", "b13") and is_pair(value) and len(value) == 2
        members = value if is_two else [value]
        if not all(hasattr(it, "shape") for it in members) and (value is not None or "w" in name):
            kinds = "an array or a pair (gate, up) of them" if "13" in name else "an array"
            raise TypeError(f"The experts' {name} must be {kinds}, not {type(value).__name__}.")
        if is_two and len(set(kinds_of := [_kind_of(it) for it in value])) > 1:
            raise ValueError(
                f"{name}'s gate is {kinds_of[0]} and its up is {kinds_of[1]}; they must agree."
            )
    if experts.layout == "in_out" and experts.scheme is not None:
        raise ValueError(
            "Quantised matrices have a layout of their own, which is described as [outputs, "
            "inputs]. Leave out layout='in_out'; `quantize` takes float experts in either layout."
        )


def check_fit(x: Float[Array, "... H"], experts: Experts, *, gated: bool) -> None:
    """Raise unless the experts' arrays agree with each other and with x."""
    check_experts(experts)
    for name, value in {"x": x, **arrays_of(experts)}.items():
        array = members_of(value)[0]
        if array is not None and not scheme_of(array) and not is_plain_float(array.dtype):
            raise TypeError(f"{name} is {array.dtype}; it must be a float of 16 bits or more.")
    w2_form = "[E, H, I]" if experts.layout == "out_in" else "[E, I, H]"
    if experts.w2.ndim != 3 or 0 in experts.w2.shape:
        raise ValueError(f"w2 has shape {experts.w2.shape}; it must be a non-empty {w2_form}.")

    _, hidden, inner = sizes_of(experts)
    if x.shape[-1:] != (hidden,):
        other = "in_out" if experts.layout == "out_in" else "out_in"
        hint = f" Do they lie as layout={other!r} says?" if x.shape[-1:] == (inner,) else ""
        raise ValueError(f"x has shape {x.shape}, but the experts need [..., {hidden}].{hint}")
    for name, value in arrays_of(experts).items():
        if is_pair(value) and not gated:
            raise ValueError(f"{name} is a pair (gate, up), but the activation has gated=False.")
        shapes = _allowed_shapes(experts, name, 1 + gated)
        if value is not None and (shape := members_of(value)[0].shape) not in shapes:
            raise ValueError(
                f"{'Each of ' * is_pair(value)}{name} has shape {shape}, but w2 {w2_form} = "
                f"{experts.w2.shape}, layout={experts.layout!r} and an activation with "
                f"gated={gated} need {' or '.join(map(str, shapes))}."
            )


def _allowed_shapes(experts: Experts, name: str, parts: int) -> list[tuple[int, ...]]:
    count, hidden, inner = sizes_of(experts)
    outputs = [(inner,)] if is_pair(getattr(experts, name)) else [(parts, inner), (parts * inner,)]
    if name == "w13" and experts.layout == "in_out":
        return [(count, hidden, *form) for form in outputs]
    return {
        "w13": [(count, *form, hidden) for form in outputs],
        "b13": [(count, *form) for form in outputs],
        "w2": [experts.w2.shape],
        "b2": [(count, hidden)],
    }[name]


def _kind_of(array: Any) -> str:
    if not isinstance(array, QuantizedArray):
        return f"{array.dtype}{list(array.shape)}"
    extras = [name for name in ("zero_points", "input_scale") if getattr(array, name) is not None]
    return " with ".join([f"{array.scheme}{list(array.shape)} in blocks of {array.block}", *extras])


def _stacked(pair: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis=1), *pair)


def _split_columns(array: Array, parts: int) -> Array:
    """[E, H, parts·I] as [E, H, parts, I]."""
    shape = (*array.shape[:2], parts, math.prod(array.shape[2:]) // parts)
    return reshape_rows(array, shape, (-1, 1))


def is_plain_float(dtype: DTypeLike) -> bool:
    """An 8-bit float means nothing without its scales, so it is refused and not cast."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize >= 2
