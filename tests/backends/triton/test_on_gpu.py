"""What only a GPU can show: real sizes, every tile, far offsets, and float32's accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Routing, fused_moe, grouped_matmul, make_plan, quantize
from moe_jax.device import device_of
from tests.backends.triton.marks import skip_without_fp8
from tests.big_layers import big_layer
from tests.layers import (
    assert_close,
    assert_conforms,
    in_float32,
    normal,
    random_layer,
    with_gradients,
)

pytestmark = [pytest.mark.gpu, pytest.mark.triton]


@pytest.mark.parametrize(("slots", "experts"), [(1, 1), (1000, 31), (9000, 4096), (300001, 256)])
def test_the_sort_gives_the_plan(slots, experts):
    from moe_jax.backends.triton.sort import sort_slots

    rng = np.random.default_rng(slots)
    for low, high in [(0, experts), (-2, experts + 2), (-(2**31), 2**31), (experts - 1, experts)]:
        ids = rng.integers(low, high, (slots, 1), np.int32)
        order = jax.jit(sort_slots, static_argnums=1)(ids, experts)
        plan = jax.jit(make_plan, static_argnums=1)(ids, experts)
        expected = plan.row_slots, plan.slot_rows, np.cumsum([0, *np.asarray(plan.counts)])
        jax.tree.map(np.testing.assert_array_equal, order[:3], expected)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 2048, 768, 8, 4),
        (100, 2880, 2880, 8, 2),
        (500, 2048, 1408, 12, 2),
        (7000, 512, 1024, 3, 2),
    ],
    ids=str,
)
def test_every_height_at_real_widths(shape):
    assert_conforms(big_layer(*shape), backend="triton")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_that_are_not_aligned(dtype):
    assert_conforms(random_layer(300, 67, 45, dtype=dtype, bias=True), backend="triton")


@pytest.mark.parametrize("tokens", [16, 2000])
@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_tensor", "int8_block", "int4_w4a16", "mxfp4"])
def test_quantised_weights_at_real_widths(scheme, tokens):
    skip_without_fp8("triton", scheme)
    x, routing, experts = big_layer(tokens, 2048, 768, 8, 2)
    experts = quantize(experts, scheme)

    got = fused_moe(x, routing, experts, backend="triton")

    assert_close(got, fused_moe(in_float32(x), routing, experts, backend="reference"), 3e-2)


@pytest.mark.parametrize("rows", [10, 500])
def test_float32_is_float32_unless_lowered(rows):
    lhs, rhs = normal(0, (rows, 4096)), normal(1, (1, 4096, 136))
    exact = lhs.astype(float) @ rhs[0].astype(float)
    for precision, tolerance in [("highest", 2e-6), ("tensorfloat32", 2e-3)]:
        got = grouped_matmul(lhs, rhs, np.array([rows]), precision, backend="triton")
        assert_close(got, exact, tolerance)


@pytest.mark.parametrize(
    "shape", [(310000, 7168, 64, 4, 1), (24, 7168, 2048, 76, 2)], ids=["rows", "weights"]
)
def test_offsets_past_two_to_the_31(shape):
    if device_of(jnp.zeros(())).capability not in (80, 90, 100):
        pytest.skip("needs the memory of a data-centre card")
    x, routing, experts = layer = big_layer(*shape)
    routing.ids[:] %= shape[3] - 1
    routing.ids[-4:] = shape[3] - 1  # The last tokens get the last rows and the last expert.
    alone = layer._make(
        (
            x[-4:],
            Routing(routing.ids[-4:] * 0, routing.weights[-4:]),
            jax.tree.map(lambda array: array[-1:], experts),
        )
    )

    got = with_gradients(layer, x, backend="triton")

    got = {name: array[-1 if name in ("w13", "w2") else -4 :] for name, array in got.items()}
    assert_close(got, with_gradients(alone, x[-4:], backend="reference"), 2e-2)
