"""4-bit weights on the fp8 tensor cores: every way in which a group's scale is applied."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Experts, Routing, fused_moe, quantize
from tests.big_layers import big_layer
from tests.layers import assert_close, normal, relative_error

pytestmark = pytest.mark.gpu

FORMATS = [("mxfp4_w4a8", None), *(("int4_w4a8", size) for size in (32, 64, 128, 256, -1))]


@pytest.mark.parametrize(("scheme", "group_size"), FORMATS)
def test_scales_that_rise_and_fall_along_a_row(scheme, group_size):
    """The rows are exact in fp8, so only the tensor cores' own sums round."""
    from moe_jax.backends.mosaic.steps import matmul

    exponents = np.random.default_rng(0).integers(-12, 12, (1, 136, 35)).repeat(32, -1)
    exponents[:, :8], exponents[:, 8:16] = np.arange(1120) // 32, -(np.arange(1120) // 32)
    floats = (normal(0, exponents.shape) * 2.0**exponents).astype(np.float32)[..., :1096]
    floats[:, 20, :256], floats[:, 21], floats[:, 22, 700] = 0, 0, np.nan
    matrices = quantize(Experts(floats, floats.mT), scheme, group_size=group_size).w13
    rows = np.random.default_rng(1).choice(np.float32([-1, 0.5, 0, 1]), (300, 1096))

    settings = {"transpose_rhs": True, "dtype": jnp.dtype("float32"), "precision": None}
    run = jax.jit(functools.partial(matmul, **settings))
    got = np.asarray(run(rows.astype(jnp.bfloat16), matrices, np.int32([0, 300]))).T

    expected = np.asarray(matrices.to_dense(jnp.float32), np.float64)[0] @ rows.T
    assert np.isnan(got[22]).all() and not got[21].any()
    assert max(map(relative_error, *(np.delete(it, 22, 0) for it in (got, expected)))) < 4e-3


@pytest.mark.parametrize("scheme", ["mxfp4_w4a8", "int4_w4a8"])
def test_a_token_gets_the_same_bits_in_any_batch(scheme):
    x, routing, experts = big_layer(900, 648, 392, 4, 2)
    experts = quantize(experts, scheme)

    def run(count, dtype="bfloat16", backend="mosaic"):
        own = Routing(routing.ids[:count], routing.weights[:count])
        return fused_moe(x[:count].astype(dtype), own, experts, backend=backend)

    whole = run(900)
    assert_close(whole, run(900, "float32", "reference"), 3e-2)
    for count in (1, 20, 70):
        assert_close(run(count), whole[:count], 0)
