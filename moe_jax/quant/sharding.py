"""Keeping a stack of matrices split over a mesh while its layout changes.

Explicit axes cannot follow the reshapes that cut a matrix into blocks and tiles. So the compiler
partitions that work, as it does on automatic axes, and is told how the result should lie.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array

Result = TypeVar("Result")
Split = str | tuple[str, ...] | None  # An entry of a PartitionSpec.
Sides = tuple[int | None, int | None]  # The axes of an array that run along N and along K.

PLAIN: Sides = (-2, -1)
BIAS: Sides = (-1, None)


class Splits(NamedTuple):
    """The explicit mesh axes that split matrices [..., N, K]."""

    mesh: AbstractMesh
    stack: tuple[Split, ...]
    sides: tuple[Split, ...]

    def sharding(self, shape: tuple[int, ...], sides: Sides) -> NamedSharding:
        """For an array of the result. A side that will not divide hands its split to another."""
        spec = [*self.stack, *[None] * (len(shape) - len(self.stack))]
        for split, axis in zip(self.sides, sides, strict=True):
            if split is None or axis is None:
                continue
            names = [split] if isinstance(split, str) else split
            ways = math.prod(self.mesh.shape[name] for name in names)
            for other in (axis, *range(len(shape) - 1, len(self.stack) - 1, -1)):
                if spec[other] is None and shape[other] % ways == 0:
                    spec[other] = split
                    break
        return NamedSharding(self.mesh, PartitionSpec(*spec))


def splits_of(array: Array, stacked: int | None = None, sides: Sides = PLAIN) -> Splits:
    """Those of an array whose first `stacked` axes number its matrices; by default all but two."""
    sharding = jax.typeof(array).sharding
    spec = tuple(sharding.spec) + (None,) * (array.ndim - len(sharding.spec))
    along = tuple(None if axis is None else spec[axis] for axis in sides)
    return Splits(sharding.mesh, spec[: -2 if stacked is None else stacked], along)


def keeping_splits(
    function: Callable[[Any], Result],
    argument: Any,
    splits: Splits,
    sides_of: Callable[[Result], Iterable[Sides]] = lambda _: [PLAIN],
) -> Result:
    """`function(argument)`, split as `splits` says. `sides_of` describes each leaf of it."""
    if not splits.mesh.explicit_axes:
        return function(argument)
    run = jax.sharding.auto_axes(jax.jit(function), axes=splits.mesh.explicit_axes)
    whole = NamedSharding(splits.mesh, PartitionSpec())
    result = jax.eval_shape(lambda argument: run(argument, out_sharding=whole), argument)
    leaves, structure = jax.tree.flatten(result)
    shardings = map(splits.sharding, (leaf.shape for leaf in leaves), sides_of(result))
    return run(argument, out_sharding=jax.tree.unflatten(structure, shardings))


def reshape_rows(array: Array, shape: tuple[int, ...], sides: Sides = PLAIN) -> Array:
    """Give the rows of w13 or b13 another form, such as [E, 2, I] for [E, 2I]."""
    if array.shape == shape or not (splits := splits_of(array, 1, sides)).mesh.explicit_axes:
        return array.reshape(shape)
    return jax.lax.reshape(array, shape, out_sharding=splits.sharding(shape, sides))
