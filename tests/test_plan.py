import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import make_plan, permute, unpermute
from tests.layers import assert_close, normal

plan_of = jax.jit(make_plan, static_argnums=(1, 2))


def plan_by_hand(ids, num_experts, block_size):
    """The used rows' slots and the used blocks' experts."""
    slots, experts = [], []
    for expert in range(num_experts):
        mine = np.flatnonzero(ids.ravel() == expert).tolist()
        mine += [ids.size] * (-len(mine) % block_size)
        slots += mine
        experts += [expert] * (len(mine) // block_size)
    return slots, experts


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_groups_every_routed_slot_once_and_in_order(seed):
    rng = np.random.default_rng(seed)
    tokens, k = rng.integers(0, 40), rng.integers(1, 5)
    experts, block = int(rng.choice([1, 5, 60])), int(rng.choice([1, 2, 7, 16]))
    spread = np.arange(tokens * k).reshape(tokens, k) % experts  # Needs the most padding.
    for ids in (
        rng.integers(-2, experts + 2, (tokens, k)),
        np.full((tokens, k), experts - 1),
        spread,
    ):
        plan = jax.device_get(plan_of(ids, experts, block))

        slots, blocks = plan_by_hand(ids, experts, block)
        rows, routed = len(plan.row_slots), (ids >= 0) & (ids < experts)
        assert plan.row_slots.tolist() == slots + [ids.size] * (rows - len(slots))
        assert plan.block_experts.tolist() == blocks + [experts] * (rows // block - len(blocks))
        assert plan.counts.tolist() == [(ids == expert).sum() for expert in range(experts)]
        assert plan.row_slots[plan.slot_rows[routed]].tolist() == np.flatnonzero(routed).tolist()
        assert (plan.slot_rows[~routed] == rows).all()


def test_skipped_slots_are_not_counted_and_give_zeros():
    plan = make_plan(np.array([[0, -1], [-1, -1], [3, 1]]), 4, 2)
    x = normal(0, (3, 5))
    rows = jnp.where(plan.row_slots[:, None] < 6, permute(x, plan), jnp.nan)

    assert plan.counts.tolist() == [1, 1, 0, 1]
    weights = np.array([[2, np.nan], [np.inf, 1], [1, 3]], np.float32)
    assert_close(unpermute(rows, plan, weights), x * [[2], [0], [4]], 1e-7)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_narrow_ids_are_counted_in_int32(dtype):
    plan = make_plan(np.full((300, 1), 100, dtype), 400)
    assert (plan.counts[100], plan.counts.sum(), plan.counts.dtype) == (300, 300, jnp.int32)


def test_own_experts_between_permute_and_unpermute():
    ids = np.random.default_rng(0).integers(0, 5, (2, 7, 3))
    x, weights, matrices = normal(0, (2, 7, 6)), normal(1, ids.shape), normal(2, (5, 6, 4))

    def by_plan(x, weights):
        plan = make_plan(ids, 5, block_size=4)
        blocks = permute(x, plan).reshape(-1, 4, 6)
        mine = jnp.asarray(matrices).at[plan.block_experts].get(mode="clip")
        return unpermute(
            jnp.matmul(blocks, mine, precision="highest").reshape(-1, 4), plan, weights
        )

    def densely(x, weights):
        return jnp.einsum("bth,btk,btkhn->btn", x, weights, matrices[ids], precision="highest")

    for transform in (jax.jit, lambda f: jax.jit(jax.jacrev(f, (0, 1)))):
        assert_close(transform(by_plan)(x, weights), transform(densely)(x, weights), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan: make_plan(np.zeros((3, 2), np.float32), 4), "must be integers"),
        (lambda plan: make_plan(np.zeros((3, 2), int), 4, 0), "block_size=0"),
        (lambda plan: make_plan(np.zeros((3, 2), int), 4, 2**30), "the limit is"),
        (lambda plan: permute(np.zeros((4, 8)), plan), r"x has shape \(4, 8\)"),
        (lambda plan: unpermute(np.zeros((5, 8)), plan), r"needs \[6, H\]"),
        (lambda plan: unpermute(np.zeros((6, 8)), plan, np.ones(3)), r"needs \(3, 2\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(make_plan(np.zeros((3, 2), int), 4))


def test_lists_are_taken_and_ids_are_no_plan():
    ids = [[1], [0]]
    plan = make_plan(ids, 2)

    rows = permute([[1.0], [2.0]], plan)

    np.testing.assert_array_equal(unpermute(rows.tolist(), plan, [[3.0], [5.0]]), [[3], [10]])
    for move in (permute, unpermute):
        with pytest.raises(TypeError, match="the Plan that make_plan gives, not list"):
            move(rows, ids)
