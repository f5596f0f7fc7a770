"""Meshes of CPU devices, and a layer run on them beside the one-device reference."""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax import Routing, fused_moe
from moe_jax.compat import HAS_MOSAIC
from moe_jax.parallel import expert_parallel, expert_shardings
from tests.layers import Layer, assert_close, normal, random_layer

DISPATCHERS = ["standard", "normal", "prefill", "low_latency", "all_gather"]
EXACT = 1e-5
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
CUBE = {"fsdp": 2, "expert": 2, "tensor": 2}
FSDP = {"fsdp_axis": "fsdp"}

needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="the Mosaic kernels need jax 0.11.2")


def make_mesh(kind=EXPLICIT, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def awkward_layer(tokens=128, experts=8, k=3, hidden=24, inner=16, **options):
    """Half the tokens name expert 0 twice. Some slots are skipped, and have NaN weights."""
    layer = random_layer(tokens, hidden, inner, experts, k, **{"bias": True} | options)
    ids, weights = layer.routing.ids.reshape(-1, k), layer.routing.weights.reshape(-1, k)
    ids[: len(ids) // 2, :2] = 0
    ids[3::7, -1], ids[5::11] = -1, experts
    weights[(ids < 0) | (ids == experts)] = np.nan
    return layer


def hard_routings(layer):
    """Routings of one shape, so that they share a compiled program."""
    ids = np.where(np.isnan(layer.routing.weights), -1, layer.routing.ids)
    first_half = np.arange(len(ids))[:, None] < len(ids) // 2
    return {
        "crowded, with repeats and skipped slots": layer,
        "even": layer.with_ids(
            np.where(ids < 0, -1, random_layer(len(ids), experts=8).routing.ids)
        ),
        "every slot on expert 0": layer.with_ids(np.minimum(ids, 0)),
        "half the ranks send nothing": layer.with_ids(np.where(first_half, -1, ids)),
        "nobody sends anything": layer.with_ids(np.full_like(ids, -1)),
    }


def lay_out(layer, mesh, token_spec=None, **axes):
    """The layer's arrays where `expert_parallel` wants them."""
    if token_spec is None:
        token_spec = P(tuple(name for name in mesh.axis_names if name != "tensor"))
    x, routing = jax.device_put((layer.x, layer.routing), NamedSharding(mesh, token_spec))
    shardings = expert_shardings(layer.experts, mesh, **axes)
    return Layer(x, routing, jax.device_put(layer.experts, shardings))


def share_held(tree):
    """The part of the tree's bytes that lies on one device."""
    leaves = jax.tree.leaves(tree)
    held = [math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in leaves]
    return sum(held) / sum(a.size * a.dtype.itemsize for a in leaves)


class Collective(NamedTuple):
    kind: str
    dtype: str
    size: int


def collectives(compiled, smallest=0):
    """Each result of a collective in a compiled program that has so many elements or more."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    found = [
        Collective(kind, dtype, math.prod(map(int, re.findall(r"\d+", shape))))
        for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-done)?\(", compiled.as_text())
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    ]
    return sorted(collective for collective in found if collective.size >= smallest)


def cotangent(shape):
    return normal(7, shape, "bfloat16")


def output_and_gradients(function, layer):
    """Of `function(x, routing, experts)`, by name. Quantised matrices have none."""
    ids, experts = layer.routing.ids, layer.experts
    names = ["b13", "b2"] if experts.scheme else ["w13", "w2", "b13", "b2"]
    trained = {name: getattr(experts, name) for name in names if getattr(experts, name) is not None}

    def loss(x, weights, trained):
        y = function(x, Routing(ids, weights), dataclasses.replace(experts, **trained))
        return (y * cotangent(y.shape).astype("float32")).sum(), y

    grads, y = jax.grad(loss, (0, 1, 2), has_aux=True)(layer.x, layer.routing.weights, trained)
    return {"y": y, "x": grads[0], "weights": grads[1], **grads[2]}


def on_mesh(mesh, **options):
    run = functools.partial(expert_parallel, mesh=mesh, **options)
    return jax.jit(functools.partial(output_and_gradients, run))


@functools.cache
def on_one_device(**options):
    run = functools.partial(fused_moe, backend="reference", **options)
    return jax.jit(functools.partial(output_and_gradients, run))


def assert_matches_one_device(layer, mesh, tolerance=EXACT, token_spec=None, **options):
    shared = {k: v for k, v in options.items() if k in ("activation", "weight_on_input", "combine")}
    actual = on_mesh(mesh, **options)(lay_out(layer, mesh, token_spec))
    assert_close(actual, on_one_device(**shared)(layer), tolerance)
    return actual
