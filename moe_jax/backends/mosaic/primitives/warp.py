"""The few operations through which the router's per-lane code meets the hardware.

All else in that code is plain JAX on scalars. So with other versions of these it runs on any
device, under a `vmap` over 32 lanes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir.dialects import math
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives.ptx import (
    SCALAR,
    WARP,
    Ref,
    Scalar,
    asm,
    pure_asm,
    thread_index,
)

Real = Float[Array, ""]

WIDEST_LOAD = 4  # Entries.
# The dtypes that can be loaded, and the instruction that makes a float32 of each.
WIDEN = {"float32": "mov.b32", "bfloat16": "cvt.f32.bf16", "float16": "cvt.f32.f16"}


class Warp:
    """The 32 lanes that work on one token. All must reach each `max`, `min` and `shuffle`.

    The functions of a float are those that XLA uses on a GPU, whatever `approx_math` says.
    """

    @functools.cached_property
    def lane(self) -> Scalar:
        return thread_index() & (WARP - 1)

    def max(self, value: Scalar) -> Scalar:
        return asm("redux.sync.max.s32 $0, $1, -1;", value, results=1)[0]

    def min(self, value: Scalar) -> Scalar:
        return asm("redux.sync.min.s32 $0, $1, -1;", value, results=1)[0]

    def shuffle(self, value: Scalar, source: Scalar) -> Scalar:
        """The value that lane `source` has."""
        return asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", value, source, results=1)[0]

    def exp(self, x: Real) -> Real:
        return _from_libdevice(math.exp, x)

    def log(self, x: Real) -> Real:
        return _from_libdevice(math.log, x)

    def log1p(self, x: Real) -> Real:
        return _from_libdevice(math.log1p, x)

    def reciprocal(self, x: Real) -> Real:
        return from_bits(pure_asm("rcp.approx.f32 $0, $1;", to_bits(x)))

    def load(self, ref: Ref, row: Scalar | int, column: Scalar, count: int) -> list[Real]:
        """`ref[row, column : column + count]` as float32. `count` divides column and width."""
        size, entries = ref.dtype.itemsize, ", ".join(f"entry{i}" for i in range(count))
        vector = f".v{count}" if count > 1 else ""
        widen = " ".join(f"{WIDEN[ref.dtype.name]} ${i}, entry{i};" for i in range(count))
        text = f"""{{
            .reg .u64 from;
            .reg .b{8 * size} {entries};
            cvta.to.global.u64 from, ${count + 2};
            mad.wide.u32 from, ${count}, {size * ref.shape[1]}, from;
            mad.wide.u32 from, ${count + 1}, {size}, from;
            ld.global{vector}.b{8 * size} {{{entries}}}, [from];
            {widen}
        }}"""
        return list(map(from_bits, asm(text, row, column, address_of=ref, results=count)))


def to_bits(x: Real) -> Scalar:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Scalar) -> Real:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _from_libdevice(operation: Callable[[Any], Any], x: Real) -> Real:
    def emit(_: Any, x: Any) -> Any:
        return mgpu.FragmentedArray.splat(operation(x.registers.item()), ())

    result = plgpu.ShapeDtypeStruct((), jnp.float32, layout=SCALAR)
    return plgpu.inline_mgpu(arg_types=[SCALAR], return_type=result)(emit)(x)
