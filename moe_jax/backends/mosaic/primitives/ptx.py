"""Inline PTX, and code for single CUDA threads, which Pallas otherwise hides inside a warpgroup.

A Pallas scalar is a register of each of the warpgroup's 128 threads. Pallas takes the copies to
be equal but does not rely on it, so scalar arithmetic, loads and stores that start from
`thread_index()` are ordinary per-thread code. The interpreter runs neither that nor PTX.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxtyping import Array, Int

from moe_jax.compat import interpreting, llvm, mgpu_utils, read_only_ref_type, tensor_map

WARP = 32
WARPGROUP = 128
WARPS = WARPGROUP // WARP

Ref = Any  # A Pallas reference to global or shared memory, or to barriers.
Scalar = Int[Array, ""]

TYPES = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "int8": "s8"}  # By dtype.
SCALAR = plgpu.Layout.WG_SPLAT(())
_INTEGER = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)


class TensorMap(NamedTuple):
    """A global array as TMA copies it, a box at a time. Its address is that of its descriptor."""

    array: Ref
    box: tuple[int, ...]
    swizzle: int | None


def asm(
    text: str,
    *operands: Scalar | int,
    address_of: Ref | TensorMap = None,
    results: int = 0,
    writes: bool = False,
) -> list[Scalar]:
    """Run `text`, as `asm volatile` does. Its $0, $1, ... are the int32 results, the int32
    operands, and last the address of a global array, which it `writes` or only reads.
    """

    def pointer(context: Any, ref: ir.Value) -> ir.Value:
        if isinstance(address_of, TensorMap):
            return tensor_map(context, ref, address_of.box, address_of.swizzle)
        return mgpu_utils.memref_ptr(ref)

    def emit(context: Any, scalars: list[Any], refs: list[Any]) -> list[Any]:
        inputs = *registers_of(scalars), *(_address(pointer(context, ref), 64) for ref in refs)
        settings: Any = {"has_side_effects": True, "convergent": True}
        if not results:
            mgpu_utils.inline_ptx(text, *inputs, **settings)
            return []
        types = [ir.IntegerType.get_signless(32)] * results
        return list(
            map(_scalar, mgpu_utils.inline_ptx(text, *inputs, result_types=types, **settings))
        )

    array = address_of.array if isinstance(address_of, TensorMap) else address_of
    refs = [] if array is None else [array]
    ref_type = plgpu.RefType() if writes else read_only_ref_type()
    arg_types = [SCALAR] * len(operands), [ref_type] * len(refs)
    run = plgpu.inline_mgpu(arg_types=arg_types, return_type=[_INTEGER] * results)(emit)
    return run(list(map(as_integer, operands)), refs)


def pure_asm(text: str, *operands: Scalar | int) -> Scalar:
    """The int32 $0 that `text` computes from $1, $2, ..., with no other effect."""

    def emit(_: Any, *scalars: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        return _scalar(mgpu_utils.inline_ptx(text, *registers_of(scalars), result_types=i32))

    run = plgpu.inline_mgpu(arg_types=[SCALAR] * len(operands), return_type=_INTEGER)(emit)
    return run(*map(as_integer, operands))


def shared_address(ref: Ref, transforms: tuple[Any, ...] = ()) -> Scalar:
    """The byte at which a buffer starts in shared memory."""
    find = plgpu.inline_mgpu(arg_types=[plgpu.RefType(transforms)], return_type=_INTEGER)
    return find(lambda _, ref: _scalar(_address(mgpu_utils.memref_ptr(ref), 32)))(ref)


def thread_index() -> Scalar:
    """threadIdx.x"""
    return pure_asm("mov.u32 $0, %tid.x;")


def warp_index() -> Scalar:
    """Within the warpgroup."""
    return rem(div(thread_index(), WARP), WARPS)


def cta_index() -> Scalar:
    """blockIdx.x"""
    return lax.axis_index("cta")


def as_integer(value: Scalar | int) -> Scalar:
    """A truth value is not cast: to lower that, Mosaic asks a new ptxas process for its version."""
    if isinstance(value, int):
        return np.int32(value)  # type: ignore[return-value]  # Far quicker to trace than an array.
    if value.dtype == jnp.bool:
        return lax.select(value, np.int32(1), np.int32(0))
    return lax.convert_element_type(value, jnp.int32)


def cond(condition: Scalar, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """As `lax.cond`, but quicker to lower: see `as_integer`."""
    return lax.switch(as_integer(condition), [if_false, if_true])


def when(condition: Scalar) -> Callable[[Callable[[], None]], None]:
    return lambda body: cond(condition, body, lambda: None)


def for_each(count: Scalar, most: int, body: Callable[[Scalar], None]) -> None:
    """Run `body(i)` for every i below `count`, shared out among the warpgroup's threads."""
    if interpreting():
        pl.loop(0, count)(body)
        return
    # Spare threads repeat the last i. If a warp diverges, ptxas may serialise the kernel's MMAs.
    for first in range(0, most, WARPGROUP):
        index = jnp.minimum(first + rem(thread_index(), WARPGROUP), count - 1)
        when(first < count)(functools.partial(body, index))


def strided_loop(
    start: Scalar, stop: Scalar | int, stride: Scalar | int, body: Callable[[Scalar], None]
) -> None:
    """`for i in range(start, stop, stride)`, where each thread may have its own bounds."""

    def step(index: Scalar) -> Scalar:
        body(index)
        return index + stride

    lax.while_loop(lambda index: index < stop, step, start)


def has_atomics() -> bool:
    return not interpreting()


def sync_cta() -> None:
    """__syncthreads()"""
    asm("barrier.sync 0;")


def sync_warpgroup() -> None:
    """Let each of its threads see what the others have written to shared memory."""
    if not interpreting():
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def fence_proxies() -> None:
    """Order this thread's ordinary accesses to shared memory with TMA's and the tensor cores'."""
    if interpreting():
        plgpu.commit_smem()
    else:
        asm("fence.proxy.async.shared::cta;")


def div(a: Scalar, b: Scalar | int) -> Scalar:
    """`a // b` where neither is negative, without the instructions that round down."""
    return lax.div(a, as_integer(b))


def rem(a: Scalar, b: Scalar | int) -> Scalar:
    return lax.rem(a, as_integer(b))


def ceil_div(a: Scalar, b: Scalar | int) -> Scalar:
    return div(a + (b - 1), b)


def count_bits(mask: Scalar) -> Scalar:
    return pure_asm("popc.b32 $0, $1;", mask)


def registers_of(scalars: Any) -> list[ir.Value]:
    """Inside `inline_mgpu`: the register of each scalar."""
    return [scalar.registers.item() for scalar in scalars]


def _scalar(register: ir.Value) -> Any:
    return mgpu.FragmentedArray.splat(register, (), is_signed=True)


def _address(pointer: ir.Value, bits: int) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), pointer)
