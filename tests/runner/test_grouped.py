"""`grouped_matmul` and `grouped_mlp` against loops over the groups."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Routing, fused_moe, grouped_matmul, grouped_mlp
from tests.layers import TOLERANCE, assert_close, in_float32, normal, on_gpu, random_layer
from tests.stand_in import STAND_IN

backends = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("xla", "float32"),
        ("xla", "bfloat16"),
        ("reference", "float32"),
        (STAND_IN, "float32"),
        on_gpu("mosaic", "bfloat16"),
        on_gpu("mosaic", "float16"),
    ],
)


def by_groups(lhs, rhs, dout, sizes, first=0):
    """The product and its two gradients."""
    lhs, rhs, dout = (array.astype(np.float64) for array in (lhs, rhs, dout))
    out, dlhs, drhs = np.zeros_like(dout), np.zeros_like(lhs), np.zeros_like(rhs)
    bounds = np.cumsum([0, *sizes])[first:]
    for group, matrix in enumerate(rhs):
        rows = slice(bounds[group], bounds[group + 1])
        out[rows], dlhs[rows] = lhs[rows] @ matrix, dout[rows] @ matrix.T
        drhs[group] = lhs[rows].T @ dout[rows]
    return out, dlhs, drhs


@functools.partial(jax.jit, static_argnames=("backend", "transpose"))
def with_gradients(lhs, rhs, dout, sizes, offset=None, *, backend, transpose=False):
    def run(lhs, rhs):
        rhs = rhs.mT if transpose else rhs
        options = {"group_offset": offset, "transpose_rhs": transpose, "backend": backend}
        return grouped_matmul(lhs, rhs, sizes, "highest", **options)

    out, pull_back = jax.vjp(run, lhs, rhs)
    return out, *pull_back(dout)


def operands(rows, dtype):
    shapes = (rows, 72), (4, 72, 40), (rows, 40)
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


@backends
@pytest.mark.parametrize("transpose", [False, True])
def test_product_and_gradients_ignore_nans_outside_the_groups(backend, dtype, transpose):
    for sizes in (
        [100, 100, 100, 100],
        [4, 0, 4, 0],
        [0, 5, 0, 3],
        [0, 0, 0, 0],
        [1, 127, 129, 0],
        [2, 0, 3, 0],
        [250, 0, 250, 9],
    ):
        lhs, rhs, dout = operands(400, dtype)
        lhs[sum(sizes) :] = dout[sum(sizes) :] = rhs[np.equal(sizes, 0)] = np.nan

        got = with_gradients(lhs, rhs, dout, np.uint8(sizes), backend=backend, transpose=transpose)

        assert_close(got, by_groups(lhs, rhs, dout, sizes), TOLERANCE[dtype])
        assert not got[0][sum(sizes) :].any()
        assert not got[1][sum(sizes) :].any()
        assert not np.asarray(got[2])[np.equal(sizes, 0)].any()


@backends
def test_group_offset_picks_the_groups_that_rhs_holds(backend, dtype):
    lhs, rhs, dout = operands(40, dtype)
    sizes = np.array([3, 7, 0, 9, 2, 11, 5])
    for first in (0, 2, 3):
        got = with_gradients(lhs, rhs, dout, sizes, np.array([first]), backend=backend)
        assert_close(got, by_groups(lhs, rhs, dout, sizes, first), TOLERANCE[dtype])


@backends
def test_wild_sizes_stay_inside_the_rows(backend, dtype):
    lhs, rhs, dout = operands(8, dtype)
    got = with_gradients(lhs, rhs, dout, np.int32([-5, 3, 2**31 - 1, 2**31 - 1]), backend=backend)
    assert_close(got, by_groups(lhs, rhs, dout, [0, 3, 5, 0]), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("lhs_dtype", "rhs_dtype", "preferred"),
    [
        ("float32", "float32", None),
        ("bfloat16", "bfloat16", "float32"),
        ("bfloat16", "float32", None),
    ],
)
def test_it_stands_in_for_ragged_dot(lhs_dtype, rhs_dtype, preferred):
    arguments = normal(0, (9, 8), lhs_dtype), normal(1, (3, 8, 5), rhs_dtype), np.int32([4, 0, 3])
    got = grouped_matmul(*arguments, "highest", preferred)
    assert got.dtype == jnp.float32
    assert_close(got, jax.lax.ragged_dot(*in_float32(arguments), "highest"), 1e-6)


def test_no_rows():
    assert grouped_matmul(np.zeros((0, 8)), np.zeros((3, 8, 5)), [0, 0, 0]).shape == (0, 5)


@backends
def test_grouped_mlp_takes_every_kind_of_group_list(backend, dtype):
    x, _, experts = random_layer(7, experts=3, dtype=dtype, bias=True)
    routing = Routing(np.array([[0], [0], [2], [2], [2], [-1], [-1]]), np.ones((7, 1), np.float32))
    x[5:] = np.nan

    def with_gradient(function, *inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, pull_back(normal(8, y.shape, "bfloat16").astype(y.dtype))

    reference = lambda x, experts: fused_moe(x, routing, experts, backend="reference")  # noqa: E731
    expected = with_gradient(reference, *in_float32((x, experts)))
    for form, groups in {
        "counts": [2, 0, 3],
        "ends": [2, 2, 5],
        "pairs": [[0, 2], [2, 3], [0, 0]],
    }.items():
        run = functools.partial(
            grouped_mlp, groups=np.array(groups), groups_as=form, backend=backend
        )
        assert_close(
            jax.jit(with_gradient, static_argnums=0)(run, x, experts), expected, TOLERANCE[dtype]
        )


LHS, RHS, _ = operands(8, "float32")
X, _, EXPERTS = random_layer()


def by_rows(ids):
    """The first rows of X through these experts, and zeros for the rest."""
    ids = np.int32([*ids, *[-1] * (len(X) - len(ids))])[:, None]
    return fused_moe(X, Routing(ids, np.ones_like(ids, np.float32)), EXPERTS, backend="reference")


@pytest.mark.parametrize(
    ("pairs", "ids"),
    [
        ([[4, 3], [0, 2], [2, 1]], [4, 4, 4, 0, 0, 2]),
        ([[1, 2], [3, 1], [1, 2]], [1, 1, 3, 1, 1]),
        ([[7, 2], [2, -1], [2, 3]], [-1, -1, 2, 2, 2]),
        ([[2**32, 2], [1, 1], [3, 2**32]], [-1, -1, 1, *[3] * 16]),
    ],
    ids=["out of order", "an expert twice", "no such expert", "past int32"],
)
def test_pairs_describe_the_rows_in_turn(pairs, ids):
    assert_close(grouped_mlp(X, EXPERTS, np.int64(pairs), groups_as="pairs"), by_rows(ids), 1e-5)


@pytest.mark.parametrize("form", ["counts", "ends"])
def test_a_group_past_int32_takes_the_remaining_rows(form):
    y = grouped_mlp(X, EXPERTS, np.int64([2, 2**32, 0, 0, 0]), groups_as=form)
    assert_close(y, by_rows([0, 0, *[1] * 17]), 1e-5)


@pytest.mark.parametrize("x64", [False, True])
def test_sizes_and_offsets_past_int32_do_not_wrap_round(x64):
    with jax.enable_x64(x64):
        wide = jnp.asarray if x64 else np.asarray
        sizes = wide([3, 2**32, 1, 1])
        expected = np.concatenate([LHS[:3] @ RHS[0], LHS[3:] @ RHS[1]])
        assert_close(grouped_matmul(LHS, RHS, sizes), expected, 1e-5)
        for offset in (2**32, -(2**32), 2**31 - 1):
            assert not grouped_matmul(LHS, RHS, sizes, group_offset=wide(offset)).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grouped_matmul(LHS, RHS, [1, 2]), "2 group sizes for the 4 matrices"),
        (lambda: grouped_matmul(LHS, RHS, [1] * 5), "more of them and a group_offset"),
        (lambda: grouped_matmul(LHS, RHS, [1.0] * 4), r"float32\[4\]; it must be a 1-D integer"),
        (lambda: grouped_matmul(LHS, RHS, [1] * 4, transpose_rhs=True), r"\[G, N, K\]"),
        (lambda: grouped_matmul(LHS, RHS, [1] * 4, group_offset=[0, 1]), "not one integer"),
        (lambda: grouped_mlp(X, EXPERTS, [1] * 4), "as counts it must end in 5"),
        (lambda: grouped_mlp(X, EXPERTS, [1] * 5, groups_as="pairs"), "2-D integer"),
        (lambda: grouped_mlp(X, EXPERTS, [1] * 5, groups_as=1), "'counts', 'ends' or 'pairs'"),
        (lambda: grouped_mlp(X[None], EXPERTS, [1] * 5), r"must be \[rows, H\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
