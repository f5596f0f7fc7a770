"""Every private JAX name that the package uses, and every difference between JAX versions.

Pallas is imported only where needed, since the XLA backend must load without it.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun, primitives
from jax.interpreters import ad, partial_eval
from jaxtyping import Array

HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)

_PRIVATE_MODULES = {
    "llvm": "jaxlib.mlir.dialects.llvm",
    "mgpu_utils": "jax.experimental.mosaic.gpu.utils",
}


def __getattr__(name: str) -> Any:
    if name not in _PRIVATE_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(_PRIVATE_MODULES[name])


def varying_axes(array: Array) -> frozenset[str]:
    """The mapped mesh axes along which `array` may differ."""
    return jax.typeof(array).mat.varying


def with_varying_axes(aval: Any, axes: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=aval.mat.update(varying=axes))


def axes_of_batch(axis_data: Any) -> tuple[str, ...]:
    """In a batching rule: the mesh axes that split this `vmap`'s batch."""
    return tuple(axis_data.spmd_name or axis_data.explicit_mesh_axis or ())


def vmapped_axes() -> frozenset[str]:
    """The mesh axes that split the batch of an enclosing `vmap`."""
    from jax._src.core import get_axis_env

    env = get_axis_env()
    return frozenset(env.spmd_axis_names | env.explicit_mesh_axis_names)


def name_when_recomputed(identity: Primitive, name: str) -> None:
    """Make the primitive a `checkpoint_name` in the code that `jax.checkpoint` repeats."""

    def split(_: Any, unknown: Any, is_present: Any, eqn: Any) -> Any:
        repeated = eqn.replace(primitive=primitives.name_p, params={"name": name})
        saved = [] if is_present[0] else list(eqn.invars)
        return None if unknown[0] else eqn, repeated, list(unknown), [True], saved

    partial_eval.partial_eval_jaxpr_custom_rules[identity] = split


def device_count(lowering_context: Any) -> int:
    """How many devices share the computation that is being lowered."""
    return getattr(lowering_context.module_context.axis_context, "num_devices", 1)


def define_transpose_with_accumulators(primitive: Primitive, rule: Callable[..., None]) -> None:
    """`rule(cotangent, *operands)` then gets an accumulator for each linear operand."""
    from jax._src.interpreters.ad import fancy_transposes

    fancy_transposes[primitive] = rule


def gradient_ref(accumulator: Any) -> Any:
    """The ref in which a gradient is being summed, if the caller gave one."""
    from jax._src.interpreters.ad import RefAccum

    return accumulator.ref if isinstance(accumulator, RefAccum) else None


def interpreting() -> bool:
    """Whether kernels traced now will run in Pallas's interpreter."""
    from jax._src import config

    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def read_only_ref_type() -> Any:
    """The type of a kernel input for `inline_mgpu`."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    settings: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(**settings)


def store_despite_conflicts(ref: Any, value: Array) -> None:
    """`ref[...] = value`, which from 0.12 refuses a store that has bank conflicts."""
    from jax.experimental.pallas import mosaic_gpu

    if hasattr(mosaic_gpu, "store"):
        mosaic_gpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def without_state(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that makes refs of its own. Transforms around it then see a pure one.

    Pallas takes no ref that varies over a mesh, so the results are not said to vary.
    """
    from jax._src import config
    from jax._src.state.discharge import discharge_state

    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    with config._check_vma(False):
        stateful, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
        leaves = jaxpr_as_fun(discharge_state(stateful))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def tensor_map(launch_context: Any, ref: Any, box: tuple[int, ...], swizzle: int | None) -> Any:
    """Inside `inline_mgpu`: a pointer to the descriptor with which TMA copies boxes of `ref`."""
    return launch_context._get_tma_desc(ref, (), None, box, swizzle, None)


def fragmented_array(registers: Any, layout: Any, dtype: Any) -> Any:
    """Inside `inline_mgpu`: the array that a thread's registers stand for."""
    from jax.experimental.mosaic.gpu import FragmentedArray, utils

    return FragmentedArray(_registers=registers, _layout=layout, _is_signed=utils.is_signed(dtype))


def barrier_address(barriers: Any, index: Array) -> Array:
    """The byte at which `barriers[index]` lies in shared memory."""
    return _barrier_address_primitive().bind(barriers, index)


@functools.cache
def _barrier_address_primitive() -> Primitive:  # `inline_mgpu` takes no barriers.
    import jax.experimental.mosaic.gpu as mgpu
    from jax._src.pallas.mosaic_gpu import lowering
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import llvm

    primitive = Primitive("barrier_address")
    primitive.def_abstract_eval(lambda *_: jax.core.ShapedArray((), "int32"))

    @lowering.register_lowering_rule(primitive, plgpu.LoweringSemantics.Lane)
    def lower(_: Any, barriers: Any, index: Any) -> Any:
        pointer = barriers[lowering._as_index(index)].get_ptr()
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), pointer)
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    return primitive


def allow_autodiff_in_kernels() -> None:
    """Teach Mosaic GPU the addition with which `jax.vjp` sums cotangents."""
    from jax._src.pallas.mosaic_gpu import core, lowering

    rules = lowering.mosaic_lowering_rules[core.LANExWG_SEMANTICS]
    rules.setdefault(ad.add_jaxvals_p, rules[jax.lax.add_p])
