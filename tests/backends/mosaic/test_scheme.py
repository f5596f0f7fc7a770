"""What training through the rounding lowers to for sm_90, and what it saves."""

import functools

import jax
import pytest

from tests.backends.mosaic.test_lowering import forward, kernels_of, size, training
from tests.big_layers import QWEN, abstract_layer
from tests.layers import ACTIVATIONS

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
