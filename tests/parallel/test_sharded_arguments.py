"""Every public function, on seeded meshes and placements: the same answer, and still split."""

import contextlib
import functools
import math

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import moe_jax
from moe_jax import Routing, parallel
from tests.layers import assert_close, normal, random_layer
from tests.nn.layers import EVERYTHING, make_layer
from tests.parallel.meshes import AUTO, EXACT, EXPLICIT

X, ROUTING, EXPERTS = random_layer((4, 8), 16, 8, 4, 2, bias=True)
LOGITS, MASK = normal(8, (4, 8, 4)), normal(9, (4, 8)) > -1
ROWS, SIZES = X.reshape(32, 16), np.int32([9, 0, 13, 7])
PLACEMENT = parallel.Placement.initial(4, spare=4)
REFERENCE = {"backend": "reference"}


def fused_moe(x, routing, experts):
    return moe_jax.fused_moe(x, routing, experts, **REFERENCE)


def expert_parallel(x, routing, experts):
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty:
        return fused_moe(x, routing, experts)
    return moe_jax.expert_parallel(x, routing, experts, mesh=mesh, axis="b", **REFERENCE)


def route(logits, bias, mask):
    return moe_jax.route(logits, 2, bias=bias, mask=mask, num_groups=2)


def route_with_ids(logits, ids, mask):
    return moe_jax.route(logits, 2, ids=ids, mask=mask)


def losses(logits, routing, mask):
    def total(logits):
        return (
            moe_jax.load_balance_loss(logits, routing, mask=mask)
            + moe_jax.sequence_balance_loss(logits, routing, mask=mask)
            + moe_jax.z_loss(logits, mask=mask)
        )

    return jax.value_and_grad(total)(logits)[::-1]


def apply_capacity(routing, mask):
    return moe_jax.apply_capacity(routing, 4, 0.8, mask=mask)


def make_plan(ids):
    plan = moe_jax.make_plan(ids, 4, block_size=8)
    return plan.slot_rows, plan.row_slots, plan.block_experts, plan.counts


def permute(x, ids):
    return moe_jax.permute(x, moe_jax.make_plan(ids, 4))


def unpermute(ids, rows, weights):
    return moe_jax.unpermute(rows, moe_jax.make_plan(ids, 4), weights)


def grouped_matmul(rows, matrices, sizes):
    return moe_jax.grouped_matmul(rows, matrices, sizes, **REFERENCE)


def grouped_mlp(rows, experts, pairs):
    return moe_jax.grouped_mlp(rows, experts, pairs, groups_as="pairs", **REFERENCE)


def to_physical(ids, counts):
    return PLACEMENT.to_physical(ids), PLACEMENT.rank_loads(counts, 2)


def get_dispatch_layout(ids):
    layout = parallel.get_dispatch_layout(ids, 4, 4, ranks_per_node=2)
    return layout.token_in_rank, layout


def quantize(w2, w13):
    experts = moe_jax.quantize(moe_jax.Experts(w13, w2), "int8_channel")
    return experts.w2.to_dense(), moe_jax.dequantize(experts)


def layer(**options):
    return make_layer(**EVERYTHING | REFERENCE | {"use_selection_bias": False} | options)


def layer_with_routing(x, routing, mask):
    return layer(identity_experts=2)(x, routing=routing, mask=mask, return_aux=True)


def layer_with_ids(x, ids, mask):
    return layer(identity_experts=2)(x, ids=ids, mask=mask, return_aux=True)


def layer_with_hashes(x, token_ids, router_input):
    hashing = layer(hash_vocab_size=4, capacity_factor=0.9)
    return hashing(x, token_ids=token_ids, router_input=router_input, return_aux=True)


# The first array of each result has an entry for each of the first argument's.
CALLS = {
    fused_moe: (X, ROUTING, EXPERTS),
    expert_parallel: (X, ROUTING, EXPERTS),
    route: (LOGITS, normal(0, 4), MASK),
    route_with_ids: (LOGITS, ROUTING.ids, MASK),
    losses: (LOGITS, ROUTING, MASK),
    moe_jax.update_selection_bias: (LOGITS[0], np.abs(10 * LOGITS[1]).astype(np.int32)),
    apply_capacity: (ROUTING, MASK),
    make_plan: (ROUTING.ids,),
    permute: (X, ROUTING.ids),
    unpermute: (ROUTING.ids, normal(0, (64, 16)), ROUTING.weights),
    grouped_matmul: (ROWS, EXPERTS.w2, SIZES),
    grouped_mlp: (ROWS, EXPERTS, np.stack([np.int32([2, 0, 3, 1]), SIZES], 1)),
    to_physical: (ROUTING.ids, SIZES),
    get_dispatch_layout: (ROUTING.ids.reshape(32, 2),),
    quantize: (EXPERTS.w2, EXPERTS.w13),
    layer_with_routing: (X, Routing(ROUTING.ids + 4, ROUTING.weights), MASK),
    layer_with_ids: (X, 3 * ROUTING.ids - 4, MASK),
    layer_with_hashes: (X, ROUTING.ids[..., 0], X[::-1]),
}


def placed_at_random(arguments, mesh, rng):
    """Each array on the host, or split along any axes. The first is split along its first."""

    def place(index, array):
        if index and rng.random() < 0.25:
            return array
        splits = [[] for _ in array.shape]
        for turn, name in enumerate(rng.permutation(mesh.axis_names).tolist()):
            axis = 0 if index == turn == 0 else rng.integers(array.ndim + 1)
            ways = math.prod(mesh.shape[n] for n in [*splits[axis % array.ndim], name])
            if axis < array.ndim and array.shape[axis] % ways == 0:
                splits[axis].append(name)
        return jax.device_put(array, NamedSharding(mesh, P(*map(tuple, splits))))

    leaves, structure = jax.tree.flatten(arguments)
    return structure.unflatten([place(index, leaf) for index, leaf in enumerate(leaves)])


@functools.cache
def on_one_device(function):
    return jax.jit(function)(*CALLS[function])


def check(function, kinds, seed):
    rng = np.random.default_rng([seed, *function.__name__.encode()])
    sizes = [(2, 4), (4, 2), (2, 2)][rng.integers(3)]
    mesh = jax.make_mesh(sizes, ("a", "b"), kinds, devices=jax.devices("cpu")[: math.prod(sizes)])
    arguments, expected = placed_at_random(CALLS[function], mesh, rng), on_one_device(function)

    # JAX itself needs the context to differentiate on explicit axes.
    with jax.set_mesh(mesh) if function is losses or rng.integers(2) else contextlib.nullcontext():
        actual = jax.jit(function)(*arguments)

    assert_close(actual, expected, EXACT)
    assert not jax.tree.leaves(actual)[0].sharding.is_fully_replicated


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=["explicit", "auto"])
@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_arguments_are_taken_however_they_lie(function, kind):
    for seed in range(2 if kind is EXPLICIT else 1):
        check(function, (kind, kind), seed)
