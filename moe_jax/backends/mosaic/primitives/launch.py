"""Launching a kernel whose refs are one typed record.

The caller fills the record's fields with what each ref is to be, and the kernel gets the same
record with refs in their place. Records may nest, and a field that is None stays None.

    an array            an input in global memory (the field's name ends in _gmem)
    a ShapeDtypeStruct  an output there, which `launch` gives back in the same field
    an InOut            an input that the kernel updates in place, and `launch` gives back
    a Buffer            an array in shared memory (_smem)
    an Allocation       anything else there, such as barriers
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.compat import interpreting, without_state

Refs = TypeVar("Refs")

_COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


@dataclasses.dataclass(frozen=True)
class InOut:
    """XLA copies the array first if it has other uses."""

    array: Array


@dataclasses.dataclass(frozen=True)
class Buffer:
    shape: tuple[int, ...]
    dtype: DTypeLike
    transforms: tuple[Any, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Allocation:
    """Some of Pallas's scratch types, and what makes the field's value of their refs."""

    types: Any
    wrap: Callable[[Any], Any] = lambda refs: refs


def launch(
    name: str, kernel: Callable[[Refs], None], ctas: int, warpgroups: int, refs: Refs
) -> Refs:
    """Run `kernel` on a grid of `ctas`. The result is `refs` with the outputs filled in."""
    fields, structure = jax.tree.flatten_with_path(refs)
    leaves: list[Any] = [
        _as_allocation(leaf) if isinstance(leaf, Buffer) else leaf for _, leaf in fields
    ]

    def places_of(kind: Any) -> list[int]:
        return [place for place, leaf in enumerate(leaves) if isinstance(leaf, kind)]

    def filled(places: list[int], values: Any) -> Refs:
        found = dict(zip(places, values, strict=True))
        return jax.tree.unflatten(structure, [found.get(*pair) for pair in enumerate(leaves)])

    in_outs, outputs = places_of(InOut), places_of(jax.ShapeDtypeStruct)
    # In order of name, so that rearranging a record moves nothing in shared memory.
    scratch = sorted(places_of(Allocation), key=lambda place: str(fields[place][0][-1]))
    inputs = [place for place in range(len(leaves)) if place not in in_outs + outputs + scratch]

    def body(*found: Any) -> None:
        gmem, smem = found[: len(found) - len(scratch)], found[len(found) - len(scratch) :]
        wrapped = [leaves[place].wrap(ref) for place, ref in zip(scratch, smem, strict=True)]
        if not interpreting():
            # The launch may overlap the kernel before, whose results are ready after the wait.
            # We never let the next one start early: it may be XLA's, whose `ld.global.nc` loads
            # can be moved ahead of its own wait.
            plgpu.griddepcontrol_wait()
        with _default_numerics():
            kernel(filled(in_outs + inputs + outputs + scratch, [*gmem, *wrapped]))

    def run(updated: list[Array], read: list[Array]) -> list[Array]:
        mutable = list(map(jax.new_ref, updated))
        results = plgpu.kernel(
            functools.partial(body, *mutable),
            out_type=tuple(leaves[place] for place in outputs),
            scratch_types=[leaves[place].types for place in scratch],
            grid=(ctas,),
            grid_names=("cta",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            kernel_name=f"moe_{name}",
            compiler_params=_COMPILER_PARAMS,
        )(*read)
        return [*map(jax.freeze, mutable), *results]

    arrays = [leaves[place].array for place in in_outs], [leaves[place] for place in inputs]
    return filled(in_outs + outputs, without_state(run, *arrays) if in_outs else run(*arrays))


@contextlib.contextmanager
def _default_numerics() -> Iterator[None]:
    """Kernels are written for 32-bit indices and the usual promotion, whatever the caller sets."""
    promotion, broadcasting = jax.numpy_dtype_promotion, jax.numpy_rank_promotion
    with jax.enable_x64(False), promotion("standard"), broadcasting("allow"):
        yield


def _as_allocation(buffer: Buffer) -> Allocation:
    return Allocation(plgpu.SMEM(buffer.shape, buffer.dtype, transforms=buffer.transforms))
