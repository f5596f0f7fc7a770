"""State written by Orbax, and compared bit for bit."""

import jax
import numpy as np
import orbax.checkpoint
from flax import nnx


def save(path, tree):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


def through_orbax(layer, abstract, path):
    """The layer saved, and opened by Orbax's own restore into the `abstract` one."""
    graph, target = nnx.split(abstract)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return nnx.merge(graph, checkpointer.restore(save(path, nnx.state(layer)), target))


def bits(tree):
    return [(a.dtype, a.shape, np.asarray(a).tobytes()) for a in jax.tree.leaves(tree)]
