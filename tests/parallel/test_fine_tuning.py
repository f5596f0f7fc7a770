"""LoRA and `scheme=` across ranks, against one device's merged or rounded weights."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from moe_jax import expert_parallel, quantize
from moe_jax.parallel import (
    AllGather,
    LowLatency,
    Normal,
    Placement,
    Prefill,
    Standard,
    run_experts,
)
from tests.adapters import by_merging, random_lora, with_lora_gradients
from tests.layers import assert_close, random_layer
from tests.parallel.meshes import (
    AUTO,
    CUBE,
    EXACT,
    EXPLICIT,
    FSDP,
    awkward_layer,
    lay_out,
    make_mesh,
    on_mesh,
    on_one_device,
)

LAYER = awkward_layer(100)
ADAPTERS = random_lora(LAYER.experts, 3, own=True, adapters=3)
ADAPTER_IDS = np.random.default_rng(0).integers(-1, 4, 100, dtype=np.int32)


@pytest.mark.parametrize(
    ("dispatch", "sizes", "options"),
    [
        ("standard", {"expert": 4}, {}),
        ("normal", CUBE, {"axis": ("fsdp", "expert")}),
        ("prefill", CUBE, FSDP),
        ("low_latency", {"expert": 8}, {"chunks": 2}),
        ("all_gather", {"fsdp": 2, "expert": 4}, FSDP),
    ],
)
def test_each_token_takes_its_own_adapter(dispatch, sizes, options):
    options = {"mesh": make_mesh(AUTO, **sizes), "dispatch": dispatch, **options}
    actual = with_lora_gradients(
        expert_parallel, LAYER, ADAPTERS, ADAPTER_IDS, backend="reference", **options
    )
    assert_close(actual, with_lora_gradients(by_merging, LAYER, ADAPTERS, ADAPTER_IDS), EXACT)


@pytest.mark.parametrize(("scheme", "inner"), [("int4_w4a16", 384), ("mxfp4", 352)])
def test_the_factors_are_cut_as_quantised_experts_are(scheme, inner):
    layer, mesh = random_layer(8, 64, inner, 2, 2), make_mesh(tensor=2)
    lora = random_lora(layer.experts, (2, 3))
    experts = jax.device_get(jax.jit(quantize, static_argnums=1)(layer.experts, scheme))
    layer = layer._replace(experts=experts)

    with jax.set_mesh(mesh):
        options = {"mesh": mesh, "axis": None, "backend": "reference"}
        actual = with_lora_gradients(expert_parallel, layer, lora, **options)

    assert_close(actual, with_lora_gradients(by_merging, layer, lora), EXACT)


def test_the_factors_are_those_of_the_physical_experts():
    places, mesh = np.arange(12) % 8, make_mesh(expert=4)
    experts = jax.tree.map(lambda array: array[places], LAYER.experts)
    lora = jax.tree.map(lambda array: array[:, places], ADAPTERS)
    options = {
        "placement": Placement.initial(8, 4),
        "adapter_ids": ADAPTER_IDS,
        "backend": "reference",
    }

    y = expert_parallel(*LAYER[:2], experts, mesh=mesh, lora=lora, **options)

    expected = with_lora_gradients(by_merging, LAYER, ADAPTERS, ADAPTER_IDS)["y"]
    assert_close(y, expected, EXACT)


def between_the_calls(dispatcher, **options):
    split, lora_split = P("expert"), P(None, "expert")

    @jax.shard_map(
        mesh=make_mesh(AUTO, expert=2), in_specs=(split, split, lora_split), out_specs=split
    )
    def run(layer, adapter_ids, lora):
        arrived = dispatcher.dispatch(layer.x, layer.routing, 8)
        adapted = {"lora": lora, "adapter_ids": adapter_ids, "backend": "reference"}
        return dispatcher.combine(run_experts(arrived, layer.experts, **adapted | options))

    return jax.jit(run)(LAYER, ADAPTER_IDS, ADAPTERS)


@pytest.mark.parametrize("dispatcher", [Normal(fp8=True), Prefill(), LowLatency()], ids=str)
def test_run_experts_sends_the_adapter_ids_after_their_tokens(dispatcher):
    expected = with_lora_gradients(by_merging, LAYER, ADAPTERS, ADAPTER_IDS)["y"]
    assert_close(between_the_calls(dispatcher), expected, 0.06 if dispatcher.fp8 else EXACT)


def test_a_dispatcher_that_pads_its_rows_says_that_it_cannot_carry_them():
    @jax.tree_util.register_static
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Padding(AllGather):
        def _dispatch(self, x, handle):
            return super()._dispatch(jax.numpy.pad(x, ((0, 0), (0, -x.shape[1] % 8))), handle)

    with pytest.raises(ValueError, match="cannot carry adapter_ids"):
        between_the_calls(Padding())


def test_adapter_ids_are_checked():
    with pytest.raises(ValueError, match="adapter_ids must say which one"):
        between_the_calls(Standard(), adapter_ids=None)
    with pytest.raises(ValueError, match=r"adapter_ids has shape \(9,\)"):
        expert_parallel(
            *LAYER, mesh=make_mesh(expert=2), lora=ADAPTERS, adapter_ids=ADAPTER_IDS[:9]
        )


def test_a_scheme_rounds_the_weights_and_their_gradients_pass_straight_through():
    mesh, layer = make_mesh(EXPLICIT, **CUBE), awkward_layer(32, hidden=64, inner=128)
    step = on_mesh(mesh, scheme="int8_w8a16", backend="xla", **FSDP)
    assert_close(
        step(lay_out(layer, mesh, **FSDP)), on_one_device(scheme="int8_w8a16")(layer), EXACT
    )
