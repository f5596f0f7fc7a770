"""What only a Hopper GPU can show: the GEMMs at real sizes, far offsets and every height."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import (
    Routing,
    Tiling,
    fused_moe,
    quantize,
    quantized_array,
)
from tests.big_layers import big_layer
from tests.layers import (
    Layer,
    assert_close,
    assert_conforms,
    in_float32,
    normal,
    random_layer,
    with_frozen_experts,
    with_gradients,
)

pytestmark = pytest.mark.gpu

GRANITE_ROUTING = pathlib.Path(__file__).parents[4] / "benchmarks/data/granite_routing.npz"


def test_granite_with_its_real_routing():
    layer = big_layer(2048, 1024, 512, 32, 8)
    for ids in np.load(GRANITE_ROUTING)["ids"][[0, 11, 23]]:
        assert_conforms(layer.with_ids(ids), backend="mosaic")


@pytest.mark.parametrize(
    "shape",
    [
        (2, 2048, 768, 8, 4),
        (100, 2880, 2880, 4, 2),
        (600, 2048, 1408, 12, 2),
        (7000, 512, 1024, 3, 2),
    ],
    ids=str,
)
def test_real_widths(shape):
    assert_conforms(big_layer(*shape), backend="mosaic")


@pytest.mark.parametrize(
    ("scheme", "hidden", "tiles"),
    [
        (None, 512, None),
        ("int4_w4a16", 512, None),
        ("fp8_block", 2888, None),  # 23 lines, which short tiles take two at a time.
        ("int8_block", 2888, None),
        ("fp8_channel", 2888, None),
        ("fp8_channel", 8192, None),
        ("int8_block", 72, Tiling(rows=128)),
        ("int8_channel", 8200, None),
        ("int4_w4a16", 4096, None),  # One token takes the deepest K steps.
        ("nvfp4", 4096, None),
        ("mxfp4_w4a8", 4096, None),
    ],
)
def test_a_token_gets_the_same_bits_in_any_batch(scheme, hidden, tiles):
    x, routing, experts = big_layer(257, hidden, 256, 8, 4)
    experts = quantize(experts, scheme) if scheme else experts
    among_others = fused_moe(x, routing, experts, backend="mosaic")
    last = jax.tree.map(lambda array: array[-1:], (x, routing))
    assert_close(fused_moe(*last, experts, backend="mosaic", tiles=tiles), among_others[-1:], 0)


@pytest.mark.parametrize(
    "shape", [(40000, 7168, 64, 8, 8), (310000, 7168, 64, 4, 1)], ids=["answers", "tokens"]
)
def test_rows_past_two_to_the_31_elements(shape):
    layer = big_layer(*shape)
    layer.routing.ids[-4:] = shape[3] - 1  # The last tokens get the last rows.
    tail = layer._replace(x=layer.x[-4:], routing=jax.tree.map(lambda a: a[-4:], layer.routing))
    dy = jax.jit(lambda x: jnp.zeros_like(x).at[-4:].set(x[:4]))(layer.x)

    got = with_gradients(layer, dy, backend="mosaic")

    got |= {name: got[name][-4:] for name in ("y", "x", "weights")}
    assert_close(got, with_gradients(tail, dy[-4:], backend="reference"), 2e-2)


def test_weights_past_two_to_the_31_elements():
    x, routing, experts = layer = big_layer(24, 7168, 2048, 152, 2)
    routing.ids[:] = 150 + routing.ids % 2
    last = Layer(
        x, Routing(routing.ids - 150, routing.weights), jax.tree.map(lambda w: w[150:], experts)
    )

    got = with_gradients(layer, backend="mosaic")

    got |= {name: got[name][150:] for name in ("w13", "w2")}
    assert_close(got, with_gradients(last, backend="reference"), 2e-2)


@pytest.mark.parametrize("tokens", [700, 1100])
def test_the_middling_heights_with_skewed_routing(tokens):
    layer = big_layer(tokens, 1088, 1088, 32, 3)
    assert_conforms(layer.with_ids(layer.routing.ids**2 // 32), backend="mosaic")


UP_TO_TALL = [1, 15, 16, 17, 32, 33, 49, 100, 161, 176, 177, 192, 193, 700]


@pytest.mark.parametrize(
    ("scheme", "sizes"),
    [
        *((scheme, UP_TO_TALL) for scheme in (None, "nvfp4", "mxfp4_w4a8", "fp8_channel")),
        ("fp8_block", [*UP_TO_TALL, 1100]),  # The backward pass cuts such groups anew.
        ("int4_w4a16", [1, 8, 24, 25, 32, 33, 40, 41, 48, 49, 56, 57, 65, 2, 3]),
        ("nvfp4", [8, 9, 16, 17, 24, 25, 33, *[1] * 7]),
    ],
)
def test_tiles_end_anywhere(scheme, sizes):
    ids = np.random.default_rng(0).permutation(np.arange(len(sizes)).repeat(sizes))
    layer = big_layer(len(ids), 2440, 2568, len(sizes), 1)
    x, routing, experts = layer.with_ids(ids[:, None].astype(np.int32))
    experts = quantize(experts, scheme) if scheme else experts

    *got, dw = with_frozen_experts(x, routing, experts, backend="mosaic")

    *expected, expected_dw = with_frozen_experts(
        in_float32(x), routing, experts, backend="reference"
    )
    for ours, theirs in zip(in_float32(got), expected, strict=True):
        errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
        assert errors.max() < 6e-2  # In every row.
    assert_close(dw, expected_dw, 4e-2)


@pytest.mark.parametrize("ids", [[3, 0, 2], [1, -1, 1], [4, 0, 2**31 - 1]], ids=str)
def test_one_token_needs_no_sort(ids):
    layer = random_layer(1, 328, 200, 4, 3, dtype="bfloat16", bias=True)
    assert_conforms(layer.with_ids(np.array([ids], np.int32)), backend="mosaic")


def test_int8_blocks_with_the_largest_sums_and_an_empty_block():
    from moe_jax.backends.mosaic.steps import matmul

    rng = np.random.default_rng(0)
    codes = rng.integers(-128, 128, (1, 128, 512), np.int8)
    codes[:, :2], codes[:, 2:4], codes[..., 128:256] = -128, 127, 0
    matrices = quantized_array(codes, np.float32([[[1e-4, 1e3, 2e-4, 1e-4]]]), "int8_block")
    rows = rng.choice(np.float32([-1, 1]), (70, 512))
    rows[0], rows[1], rows[2] = 1, -1, 0

    settings = {"transpose_rhs": True, "dtype": jnp.dtype("bfloat16"), "precision": None}
    got = jax.jit(functools.partial(matmul, **settings))(
        rows.astype(jnp.bfloat16), matrices, np.int32([0, 70])
    )

    expected = rows @ np.asarray(matrices.to_dense(jnp.float32))[0].T
    assert_close(got, expected, 3e-3)
    assert_close(got[3:, 4:], expected[3:, 4:], 3e-3)
    assert not np.asarray(got[2]).any()


@pytest.mark.parametrize("combine", [True, False])
def test_wide_experts_get_their_rows_presorted(combine):
    layer = big_layer(700, 136, 4104, 3, 2)
    layer.routing.ids[::7, 0] = -1
    assert_conforms(layer, backend="mosaic", combine=combine, weight_on_input=not combine)


@pytest.mark.parametrize("scheme", ["fp8_block", "int8_block", "int8_channel"])
@pytest.mark.parametrize("tokens", [1, 600])
def test_8_bit_rows_presorted_or_unsorted(scheme, tokens):
    x, routing, experts = big_layer(tokens, 392, 2120, 3, 2)
    routing.ids[::7, 0] = -1
    experts = quantize(experts, scheme)
    run = functools.partial(fused_moe, routing=routing, experts=experts, weight_on_input=True)
    assert_close(run(x, backend="mosaic"), run(x.astype("float32"), backend="reference"), 3e-2)


@pytest.mark.parametrize("scheme", [None, "fp8_block", "int4_w4a16", "int8_w8a16", "mxfp4_w4a8"])
@pytest.mark.parametrize(
    "tiling",
    [Tiling(rows=16, up_features=256, down_features=256), Tiling(rows=128, down_features=128)],
    ids=["short and wide", "tall and narrow"],
)
def test_tile_settings_change_no_bits(scheme, tiling):
    x, routing, experts = big_layer(300, 384, 256, 4, 2)
    experts = quantize(experts, scheme) if scheme else experts
    run = functools.partial(fused_moe, x, routing, experts, backend="mosaic")
    assert_close(run(tiles=tiling), run(), 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_8_bit_codes_read_backwards_give_their_features_in_order(dtype):
    from moe_jax.backends.mosaic.steps import matmul

    matrices, rows = (
        quantize(big_layer(1, 200, 328, 1, 1).experts, "fp8_block").w2,
        normal(0, (70, 200), "bfloat16"),
    )
    settings = {"transpose_rhs": False, "dtype": jnp.dtype(dtype), "precision": None}

    got = jax.jit(functools.partial(matmul, **settings))(rows, matrices, np.int32([0, 70]))

    assert_close(got, rows.astype(np.float32) @ np.asarray(matrices.to_dense())[0], 6e-3)
