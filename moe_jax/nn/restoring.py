"""Opening saved state with Orbax, once it is known to fit its target."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding

from moe_jax.experts import is_plain_float
from moe_jax.files import user_path

Tree = TypeVar("Tree")

_MOST_LISTED = 8


def restore(path: str | os.PathLike[str], target: Tree) -> Tree:
    """The tree that Orbax saved at `path`, with `target`'s structure, dtypes and shardings.

    Unlike Orbax's own restore, it refuses a stored array that `target` lacks, and one of another
    shape or kind of code. Floats of 16 bits or more are cast to the target's dtype.

    Args:
        path: a folder written by Orbax's `StandardCheckpointer` or `PyTreeCheckpointer`.
        target: any tree of arrays or `jax.ShapeDtypeStruct`s, such as an abstract layer's state.
            A module in it stands for its `nnx.state`, and comes back as a new module.
            A leaf without a sharding is placed as it was saved.
    """
    states = _map_modules(lambda module, _: nnx.state(module), target, target)
    opened = _restore_arrays(path, states)
    return _map_modules(
        lambda module, state: nnx.merge(nnx.graphdef(module), state), target, opened
    )


def _map_modules(function: Callable[[Any, Any], Any], target: Any, tree: Any) -> Any:
    """`tree`, with `function(module, branch)` wherever `target` has a module."""

    def is_module(node: Any) -> bool:
        return isinstance(node, nnx.Pytree)

    def visit(node: Any, branch: Any) -> Any:
        return function(node, branch) if is_module(node) else branch

    return jax.tree.map(visit, target, tree, is_leaf=is_module)


def _restore_arrays(path: str | os.PathLike[str], target: Any) -> Any:
    try:
        import orbax.checkpoint  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError('restore needs Orbax: pip install "moe-jax[orbax]".') from error

    # Orbax takes no relative path, and a URL such as gs://bucket/layer is not one.
    folder = os.fspath(path) if "://" in os.fspath(path) else user_path(path).absolute()
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        stored = checkpointer.metadata(folder).item_metadata
        if stored is None:
            raise FileNotFoundError(
                f"{folder} holds no tree saved by Orbax. A CheckpointManager keeps each in a "
                "folder of its own, such as STEP/default."
            )
        if faults := _mismatches(_by_name(stored.tree), _by_name(target)):
            more = [f"and {len(faults) - _MOST_LISTED} more"] * (len(faults) > _MOST_LISTED)
            raise ValueError(
                f"{folder} does not fit the target: {'; '.join(faults[:_MOST_LISTED] + more)}. "
                "Build the target with the settings, scheme and options of what was saved."
            )
        return checkpointer.restore(folder, jax.tree.map(_on_devices, target))


def _by_name(tree: Any) -> dict[str, Any]:
    """Orbax keeps only the names along a leaf's path, and not the types of the nodes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _mismatches(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    faults = [f"{name} is stored, but the target lacks it" for name in stored if name not in wanted]
    for name, leaf in wanted.items():
        if name not in stored:
            faults.append(f"{name} is not stored")
        elif hasattr(leaf, "dtype") and hasattr(stored[name], "dtype"):
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                leaf = jax.eval_shape(jax.random.key_data, leaf)
            if _form(stored[name]) != _form(leaf):
                faults.append(
                    f"{name} is stored as {_describe(stored[name])}, not {_describe(leaf)}"
                )
    return faults


def _form(array: Any) -> tuple[tuple[int, ...], str]:
    """A shape and a kind. Only a cast within a kind keeps the meaning."""
    dtype = jnp.dtype(array.dtype)
    is_count = dtype in (jnp.int32, jnp.int64)
    kind = "float" if is_plain_float(dtype) else "count" if is_count else dtype.name
    return tuple(array.shape), kind


def _describe(array: Any) -> str:
    return f"{jnp.dtype(array.dtype)}{list(array.shape)}"


def _on_devices(leaf: Any) -> Any:
    """`eval_shape` leaves shardings that name no devices. They mean the current mesh's."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return leaf
    mesh = jax.sharding.get_mesh()
    if mesh.shape_tuple != sharding.mesh.shape_tuple:
        raise ValueError(
            f"The target is sharded over {sharding.mesh}, which names no devices. "
            "Call restore under the jax.set_mesh that the target was made under."
        )
    return leaf.update(sharding=None if mesh.empty else NamedSharding(mesh, sharding.spec))
