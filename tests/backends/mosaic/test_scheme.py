"""What training through the rounding lowers to for sm_90, and what it saves."""

import functools

import jax
import numpy as np
import pytest

from moe_jax.runner.two_way import two_way
from tests.backends.mosaic.test_lowering import forward, kernels_of, size, training
from tests.big_layers import QWEN, abstract_layer
from tests.layers import ACTIVATIONS, normal

IN_FP8 = {"dgrad_act_blockwise", "gemm_blockwise"}


@pytest.mark.parametrize(
    ("scheme", "tokens", "settings", "options"),
    [
        ("fp8_block", 8192, {"masters": True}, {}),
        (
            "fp8_block",
            1,
            {"parts": 1},
            {"activation": ACTIVATIONS["plain_relu2"], "combine": False},
        ),
        ("fp8_channel", 300, {"form": "in_out pair", "bias": True}, {"weight_on_input": True}),
        ("mxfp4", 40, {"masters": True}, {}),
    ],
    ids=["fp8_block", "one token", "fp8_channel", "mxfp4"],
)
def test_each_product_runs_once_and_dgrad_in_the_schemes_precision(
    scheme, tokens, settings, options
):
    layer = abstract_layer(tokens, *QWEN, **settings)

    found = kernels_of(functools.partial(training, scheme=scheme, **options), layer)

    is_fp8 = scheme != "mxfp4"
    assert IN_FP8 & set(found) == (IN_FP8 if is_fp8 else set())
    assert ("dgrad_act" in found) != is_fp8
    assert sum("gemm" in name or "dgrad" in name for name in found) == 4


@pytest.mark.parametrize(("tokens", "kernel"), [(8192, "wgrad"), (16384, "wgrad_blockwise")])
def test_wgrad_is_in_fp8_from_1024_rows_an_expert(tokens, kernel):
    found = kernels_of(
        functools.partial(training, scheme="fp8_block"), abstract_layer(tokens, *QWEN)
    )
    assert [name for name in found if "wgrad" in name] == [kernel] * 2


@pytest.mark.parametrize(
    ("scheme", "kernels"),
    [("fp8_block", ["transpose_blocks"]), ("fp8_channel", ["quantize_rows", "transpose_blocks"])],
)
def test_a_stack_of_layers_is_prepared_by_the_kernels_and_on_a_cpu_by_xla(scheme, kernels):
    stack = normal(0, (2, 3, 2, 136, 200))
    prepare = jax.vmap(functools.partial(two_way, scheme=scheme, backend="mosaic"))

    assert kernels_of(prepare, stack) == kernels
    second = jax.tree.map(lambda leaf: leaf[1], jax.jit(prepare)(stack))
    jax.tree.map(np.testing.assert_array_equal, second, two_way(stack[1], scheme, "xla"))


def test_xla_prepares_weights_that_jit_splits():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], ["data"]), jax.P("data"))
    prepare = jax.jit(lambda it: two_way(it, "fp8_block", "mosaic"), in_shardings=split)
    traced = prepare.trace(jax.ShapeDtypeStruct((4, 128, 128), "float32"))
    assert "mosaic_gpu" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_fp8_saves_hardly_more_rows_than_bf16_and_half_the_weights():
    layer = abstract_layer(8192, *QWEN, masters=True)

    def saved_bytes(**options):
        run = functools.partial(forward, **options)
        leaves = jax.tree.leaves(jax.eval_shape(lambda it: jax.vjp(run, it)[1], layer))
        of_experts = size([leaf for leaf in leaves if leaf.shape[:1] == (QWEN[2],)])
        return size(leaves) - of_experts, of_experts

    rows, weights = saved_bytes(scheme="fp8_block")
    rows_in_bf16, weights_in_bf16 = saved_bytes()

    assert rows < 1.01 * rows_in_bf16 and weights < 0.51 * weights_in_bf16
