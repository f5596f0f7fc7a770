"""Kernels that read the inbox where it lies, and write their sums straight into what goes back."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Backend, expert_parallel, fused_moe, quantize, register_backend
from moe_jax.activation import Activation
from moe_jax.backends.base import Load, Options
from moe_jax.parallel import AllGather, Normal
from moe_jax.plan import collect
from moe_jax.quant.rows import quantize_in_groups
from moe_jax.runner import registry
from moe_jax.runner.fused import on_inbox
from moe_jax.runner.passes import Inputs
from tests import stand_in
from tests.backends.mosaic.sm90.test_interpreted import interpreted
from tests.layers import assert_close, in_float32, random_layer
from tests.parallel.meshes import (
    DISPATCHERS,
    EXACT,
    awkward_layer,
    lay_out,
    make_mesh,
    needs_mosaic,
    on_mesh,
    on_one_device,
    output_and_gradients,
)


@dataclasses.dataclass(frozen=True)
class InboxStandIn(stand_in.Steps):
    """It has no more rows than it is promised, and leaves NaN wherever it may."""

    load: Load | None = None

    def for_load(self, load):
        return InboxStandIn(load)

    def sort(self, ids, experts):
        order = super().sort(ids, experts)
        return order._replace(row_slots=order.row_slots[: self.load.most])

    def combine(self, answers, order, weights):
        sums = collect(answers, order.slot_rows, weights, combine=True)
        return jnp.where(order.is_routed.any(1, keepdims=True) | self.load.clears, sums, jnp.nan)


@pytest.mark.parametrize("dispatch", DISPATCHERS)
def test_nothing_reads_an_unused_row_or_its_answer(dispatch, monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))
    register_backend(Backend("inbox", stand_in.matmul, steps=InboxStandIn()))
    mesh, axis = make_mesh(host=2, local=2), ("host", "local")
    step = on_mesh(mesh, axis=axis, dispatch=dispatch, backend="inbox")
    layer = awkward_layer()
    assert_close(step(lay_out(layer, mesh, axis=axis)), on_one_device()(layer), EXACT)


def sparse_layer(hidden, inner):
    """At most 24 of its 160 slots name an expert, and the tokens that have none are NaN."""
    layer = random_layer(40, hidden, inner, 4, 4, dtype="bfloat16")
    ids = np.where(np.random.default_rng(0).random((40, 4)) < 0.12, layer.routing.ids, -1)
    assert 16 < (ids >= 0).sum() <= 24
    return layer.with_ids(ids), (ids >= 0).any(1, keepdims=True)


def through_inbox(x, routing, experts, rounded=None):
    options = Options(Activation(), False, True, Load(24, 12, clears=True))
    return on_inbox(Inputs(x, routing, experts, rounded=rounded), options, "mosaic", None)


@needs_mosaic
def test_the_mosaic_kernels_gather_from_more_slots_than_they_have_rows():
    layer, is_used = sparse_layer(64, 32)
    holed = layer._replace(x=np.where(is_used, layer.x, np.nan).astype("bfloat16"))
    with interpreted():
        step = jax.jit(functools.partial(output_and_gradients, through_inbox))
        actual = jax.device_get(step(holed))
    assert_close(actual, on_one_device()(in_float32(layer)), 1e-2)


@needs_mosaic
def test_rows_in_fp8_enter_the_mosaic_kernels_as_they_are():
    (x, routing, experts), _ = sparse_layer(128, 128)
    experts = jax.jit(quantize, static_argnums=1)(experts, "fp8_block")
    rounded = quantize_in_groups(x, 128, jnp.float8_e4m3fn)
    with interpreted():
        actual = jax.device_get(
            jax.jit(through_inbox)(np.full_like(x, np.nan), routing, experts, rounded)
        )
    assert_close(actual, fused_moe(x, routing, experts, backend="reference"), 2e-2)


@needs_mosaic
@pytest.mark.parametrize("dispatch", [Normal(fp8=True), AllGather(fp8=True)], ids=str)
def test_a_ranks_kernels_have_rows_for_its_load_and_round_nothing_again(dispatch):
    x, routing, experts = random_layer(8 * 64, 256, 128, 32, 8, dtype="bfloat16")
    experts = jax.eval_shape(functools.partial(quantize, scheme="fp8_block"), experts)
    run = functools.partial(
        expert_parallel, mesh=make_mesh(expert=8), dispatch=dispatch, backend="mosaic"
    )

    text = jax.jit(run).trace(x, routing, experts).lower(lowering_platforms=("cuda",)).as_text()

    heights = {int(rows) for rows in re.findall(r"tensor<(\d+)x256xbf16>", text)}
    assert max(heights) == 2 * 64 * 8 and "quantize_rows" not in text
