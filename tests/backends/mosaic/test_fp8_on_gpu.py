"""The kernels of fp8 training that transpose their operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Experts, quantize
from moe_jax.quant.trained import with_transposed
from moe_jax.runner.two_way import two_way
from tests.backends.mosaic.outer import assert_is_outer, uneven_outer
from tests.layers import assert_close, in_float32, normal, random_layer, with_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 2, 768, 2048), "float32"), ((2, 2, 200, 136), "bfloat16"), ((5, 72, 1400), "float16")],
    ids=["float32", "bfloat16", "float16"],
)
def test_prepared_weights_have_the_bits_that_quantize_gives(scheme, shape, dtype):
    matrices = (normal(0, shape) * np.exp(normal(1, (*shape[:-1], 1)))).astype(jnp.dtype(dtype))
    matrices[0, ..., :128, :128] = 0
    if scheme == "fp8_block":
        matrices[1, ..., 3, 5], matrices[1, ..., 9, 130] = np.nan, np.inf
    w2 = np.zeros((shape[0], shape[-1], shape[-2]), matrices.dtype)

    got = two_way(matrices, scheme, "mosaic")

    assert "transpose_blocks" in two_way.lower(matrices, scheme, "mosaic").as_text()
    expected = with_transposed(quantize(Experts(matrices, w2), scheme).w13)
    jax.tree.map(np.testing.assert_array_equal, *in_numbers((got, expected)))


def in_numbers(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float32), tree)


@pytest.mark.parametrize(
    ("sizes", "features", "width", "parts", "transpose", "adds"),
    [
        ([130, 0, 3, 128, 1025, 5], 1040, 1416, 2, True, True),
        ([257, 1, 0, 700, 5], 776, 2048, 1, False, False),
        ([70000, 5], 72, 136, 1, False, True),
    ],
    ids=["a pair", "plain", "a long group"],
)
def test_fp8_wgrad(sizes, features, width, parts, transpose, adds):
    from moe_jax.backends.mosaic import fp8_training

    rows, source, order, expected = uneven_outer(sizes, features, width)
    sides = features // parts, width
    out = jax.ShapeDtypeStruct((len(sizes), *(sides[::-1] if transpose else sides)), "float32")

    @jax.jit
    def run(*operands):
        outs = fp8_training.wgrad(*operands, transpose, [out] * parts)
        twice = fp8_training.wgrad(*operands, transpose, outs) if adds else outs
        return jnp.concatenate([it.mT if transpose else it for it in twice], axis=1) / (1 + adds)

    assert_is_outer(np.asarray(run(rows, source, order)), expected)


@pytest.mark.parametrize("masters", [True, False], ids=["float32", "bfloat16"])
def test_gradients_of_a_large_batch_are_within_a_tenth_of_float32s(masters):
    layer = random_layer(4500, 1024, 520, 4, 2, dtype="bfloat16")
    layer = layer._replace(experts=in_float32(layer.experts)) if masters else layer
    dy = normal(7, layer.x.shape, "bfloat16", 2.0**-50)

    got = with_gradients(layer, dy, scheme="fp8_block", backend="mosaic")

    assert_close(got, with_gradients(in_float32(layer), dy, backend="reference"), 0.1)
