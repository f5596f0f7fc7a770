"""Products and expert MLPs on rows that are already sorted by group."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation, ActivationLike, as_activation
from moe_jax.backends.base import Problem
from moe_jax.experts import Experts, cast_matrices, check_fit, in_parts
from moe_jax.exporting import check_static_shape
from moe_jax.plan import check_row_count, group_bounds, group_of, make_plan, permute, take_rows
from moe_jax.runner.matmul import differentiable_matmul
from moe_jax.runner.registry import Selected, layer_problem, select
from moe_jax.runner.sharding import over_tokens
from moe_jax.runner.unfused import unfused_mlp

_INT32 = np.iinfo(np.int32)


def grouped_matmul(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "G K N"],
    group_sizes: Int[Array, " G"],
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Int[Array, " 1"] | int | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    transpose_rhs: bool = False,
    backend: str = "auto",
) -> Float[Array, "M N"]:
    """Multiply each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    Rows past the last group give zeros, whatever they hold. A negative size counts as zero,
    and groups end at row M at the latest.

    Args:
        lhs: the rows, sorted by group.
        rhs: a matrix for each group; [G, N, K] with `transpose_rhs`.
        group_sizes: the rows in each group.
        precision: as for `jnp.dot`; it matters only in float32.
        preferred_element_type: the result's dtype. Sums are in at least float32 anyway.
        group_offset: rhs holds only the groups from this one on, and `group_sizes` may be
            longer than rhs. The rows of the other groups give zeros.
        out_sharding: how to split the result over explicit mesh axes. By default, as lhs's rows.
    """
    lhs, rhs, group_sizes = jnp.asarray(lhs), jnp.asarray(rhs), _saturated(group_sizes)
    check_static_shape("lhs", lhs.shape)
    _check_operands(lhs, rhs, transpose_rhs)
    _check_group_list("group_sizes", group_sizes, 1)
    if len(group_sizes) < len(rhs) or (group_offset is None and len(group_sizes) > len(rhs)):
        raise ValueError(
            f"There are {len(group_sizes)} group sizes for the {len(rhs)} matrices of rhs. "
            "Give one for each, or more of them and a group_offset."
        )
    offset = _saturated(0 if group_offset is None else group_offset)
    if offset.size != 1 or not jnp.issubdtype(offset.dtype, jnp.integer):
        raise TypeError(f"group_offset is {offset.dtype}{list(offset.shape)}, not one integer.")
    operand_dtype = jnp.result_type(lhs, rhs)
    dtype = jnp.dtype(preferred_element_type or operand_dtype)
    problem = Problem(operand_dtype, dtype, len(rhs), (rhs.shape[1], rhs.shape[2]))
    selected = select(backend, problem, lhs)
    operands = lhs.astype(operand_dtype), rhs.astype(operand_dtype), group_sizes, offset
    out = _run_matmul(*operands, selected, transpose_rhs, dtype, precision)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


def grouped_mlp(
    x: Float[Array, "M H"],
    experts: Experts,
    groups: Int[Array, " E"] | Int[Array, "_ 2"],
    *,
    groups_as: Literal["counts", "ends", "pairs"] = "counts",
    activation: ActivationLike = "silu",
    backend: str = "auto",
) -> Float[Array, "M H"]:
    """Run each expert on its own rows of x, which is sorted by expert. Other rows give zeros.

    `groups_as` names the form of `groups`. For experts with 2, 0 and 3 rows, "counts" is
    [2, 0, 3], "ends" is [2, 2, 5], and "pairs" is [[0, 2], [2, 3]]: (expert, count) for each
    run of rows in turn. Pairs may name the experts in any order, at the price of two copies of the
    rows, and pairs with a count of zero may pad the list.
    """
    activation, x, groups = as_activation(activation), jnp.asarray(x), _saturated(groups)
    check_static_shape("x", x.shape)
    check_fit(x, experts, gated=activation.gated)
    if x.ndim != 2:
        raise ValueError(f"x has shape {x.shape}; it must be [rows, H].")
    if groups_as not in ("counts", "ends", "pairs"):
        raise ValueError(f"groups_as={groups_as!r} must be 'counts', 'ends' or 'pairs'.")
    _check_group_list("groups", groups, 2 if groups_as == "pairs" else 1)
    last = 2 if groups_as == "pairs" else len(experts.w2)
    if groups.shape[-1] != last:
        raise ValueError(f"groups has shape {groups.shape}; as {groups_as} it must end in {last}.")
    selected = select(backend, layer_problem(x, experts), x)
    return _run_mlp(x, experts, groups, selected, groups_as, activation)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _run_matmul(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    offset: Array,
    selected: Selected,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Array:
    def local(lhs: Array, first_row: Array, shared: tuple[Array, Array, Array]) -> Array:
        rhs, group_sizes, offset = shared
        if lhs.size == 0 or rhs.size == 0:
            return jnp.zeros_like(lhs, dtype, (len(lhs), rhs.shape[1 if transpose_rhs else 2]))
        first = jnp.clip(offset.reshape(()), -len(rhs), len(group_sizes))
        mine = jnp.clip(first + jnp.arange(len(rhs) + 1, dtype=jnp.int32), 0, len(group_sizes))
        bounds = jnp.clip(_bounds(group_sizes, rows)[mine] - first_row, 0, len(lhs))
        return differentiable_matmul(selected, lhs, rhs, bounds, transpose_rhs, dtype, precision)

    rows = len(lhs)
    return _over_rows(local, lhs, (rhs, group_sizes, offset))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _run_mlp(
    x: Array,
    experts: Experts,
    groups: Array,
    selected: Selected,
    groups_as: str,
    activation: Activation,
) -> Array:
    def local(x: Array, first_row: Array, shared: tuple[Experts, Array]) -> Array:
        experts, groups = shared
        if len(x) == 0:
            return x
        bounds = jnp.clip(_bounds(_sizes(groups, groups_as), rows) - first_row, 0, len(x))
        if groups_as != "pairs":
            return unfused_mlp(selected, x, bounds, experts, activation, None)
        pairs = group_of(jnp.arange(len(x), dtype=jnp.int32), bounds)
        plan = make_plan(jnp.append(groups[:, 0], -1)[pairs, None], len(experts.w2))
        x, bounds = permute(x, plan), group_bounds(plan.counts)
        answers = unfused_mlp(selected, x, bounds, experts, activation, None)
        return take_rows(answers, plan.slot_rows[:, 0])

    rows, experts = len(x), cast_matrices(in_parts(experts, gated=activation.gated), x.dtype)
    return _over_rows(local, x, (experts, groups))


def _over_rows(
    function: Callable[[Array, Array, Any], Array], rows: Float[Array, "M K"], shared: Any
) -> Float[Array, "M N"]:
    """`function` of each device's own rows, the number of the first of them, and `shared`."""

    def local(mine: tuple[Array, Array], shared: Any) -> Array:
        return function(mine[0], mine[1][:1].sum(dtype=jnp.int32), shared)

    check_row_count(len(rows))
    return over_tokens(local, (rows, jnp.arange(len(rows), dtype=jnp.int32)), shared, None)


def _saturated(values: Any) -> Array:
    """`jnp.asarray`, with integers as the nearest int32. A cast would keep their low bits."""

    def nearest(part: Any) -> Any:
        if type(part) is int:
            return max(_INT32.min, min(part, _INT32.max))
        if not jnp.issubdtype(getattr(part, "dtype", bool), jnp.integer):
            return part
        own = np.iinfo(part.dtype)
        return part.clip(max(own.min, _INT32.min), min(own.max, _INT32.max)).astype(np.int32)

    array = jnp.asarray(jax.tree.map(nearest, values))
    return array.astype(jnp.int32) if jnp.issubdtype(array.dtype, jnp.integer) else array


def _sizes(groups: Array, groups_as: str) -> Int[Array, " G"]:
    if groups_as == "ends":
        return jnp.diff(jax.lax.cummax(jnp.maximum(groups, 0)), prepend=0)
    return groups[:, 1] if groups_as == "pairs" else groups


def _bounds(sizes: Int[Array, " G"], rows: int) -> Int[Array, " G+1"]:
    """Bounds that never fall and stay within the rows, whatever the sizes."""
    sizes = jnp.clip(sizes, 0, rows)
    # The first sum to pass `rows` cannot have wrapped round as unsigned, and hides the later ones.
    sums = group_bounds(sizes).astype(jnp.uint32)
    return jax.lax.cummax(jnp.minimum(sums, rows)).astype(jnp.int32)


def _check_operands(lhs: Array, rhs: Array, transpose_rhs: bool) -> None:
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in (lhs, rhs)):
        raise TypeError(f"lhs is {lhs.dtype} and rhs is {rhs.dtype}; both must be floats.")
    if (lhs.ndim, rhs.ndim) != (2, 3) or lhs.shape[1] != rhs.shape[2 if transpose_rhs else 1]:
        raise ValueError(
            f"lhs has shape {lhs.shape} and rhs {rhs.shape}; with {transpose_rhs=} they must be "
            f"[M, K] and {'[G, N, K]' if transpose_rhs else '[G, K, N]'}."
        )


def _check_group_list(name: str, groups: Array, ndim: int) -> None:
    if groups.ndim != ndim or not jnp.issubdtype(groups.dtype, jnp.integer):
        raise TypeError(
            f"{name} is {groups.dtype}{list(groups.shape)}; it must be a {ndim}-D integer array."
        )
