"""LoRA's checks, its cost, and what JAX's transforms and outside backends do with it."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from moe_jax import Backend, LoRA, choose_backend, fused_moe
from moe_jax.lora import updates_of
from moe_jax.runner import registry
from moe_jax.runner.low_rank import low_rank_product
from tests import stand_in
from tests.adapters import by_merging, random_lora, with_lora_gradients
from tests.layers import assert_close, random_layer
from tests.parallel.meshes import make_mesh

LAYER = random_layer((4, 6), 32, 16)
LORA, MANY = random_lora(LAYER.experts, 3), random_lora(LAYER.experts, 3, adapters=2)
ADAPTER_IDS = (np.arange(24, dtype=np.int32) % 3 - 1).reshape(4, 6)


def factor_gradients(x, routing, experts, lora, **options):
    return jax.grad(lambda it: fused_moe(x, routing, experts, lora=it, **options).sum())(lora)


def narrow_backend(monkeypatch, obstacle):
    backend = Backend(
        "narrow", stand_in.matmul, weight_gradient=stand_in.weight_gradient, obstacle=obstacle
    )
    monkeypatch.setitem(registry._BACKENDS, "narrow", lambda: backend)
    return backend


def test_frozen_experts_get_no_gradient_in_the_compiled_program():
    def products_like_w2(function):
        text = jax.jit(function).lower(*LAYER).compile().as_text()
        return re.findall(r"f32\[5,(?:32,16|16,32)\]\S* dot\(", text)

    def with_experts(x, routing, experts):
        return jax.grad(lambda it: fused_moe(x, routing, it, **options).sum())(experts)

    options = {"lora": LORA, "backend": stand_in.STAND_IN}
    assert products_like_w2(with_experts)
    assert not products_like_w2(functools.partial(factor_gradients, **options))


def test_no_array_grows_with_adapters_times_tokens():
    def largest(tokens, adapters):
        layer = random_layer(tokens, 32, 16)
        lora, ids = random_lora(layer.experts, 3, adapters=adapters), np.zeros(tokens, np.int32)
        program = jax.make_jaxpr(factor_gradients)(*layer, lora, adapter_ids=ids)
        shapes = re.findall(r":\w+\[([\d,]+)\]", str(program))
        return max(np.prod([int(side) for side in shape.split(",")]) for shape in shapes)

    assert largest(4096, 100) <= 2 * largest(4096, 1)  # The blocks' padding may double the rows.


def test_sharded_tokens_and_a_vmap_give_the_merged_answer():
    expected = with_lora_gradients(by_merging, LAYER, MANY, ADAPTER_IDS)

    def by_example(x, routing, experts, *, lora, adapter_ids):
        run = functools.partial(fused_moe, experts=experts, lora=lora, backend=stand_in.STAND_IN)
        return jax.vmap(run, in_axes=0)(x, routing, adapter_ids=adapter_ids)

    assert_close(with_lora_gradients(by_example, LAYER, MANY, ADAPTER_IDS), expected, 1e-5)
    with jax.set_mesh(make_mesh(AxisType.Explicit, data=2)):
        x, routing, ids = jax.device_put((*LAYER[:2], ADAPTER_IDS), jax.P("data"))
        layer, lora = LAYER._replace(x=x, routing=routing), jax.device_put(MANY, jax.P("data"))
        got = with_lora_gradients(fused_moe, layer, lora, ids, backend=stand_in.STAND_IN)
    assert_close(got, expected, 1e-5)
    assert got["y"].sharding.spec[0] == "data"


def test_the_rank_is_padded_until_an_outside_backend_takes_it(monkeypatch):
    narrow_backend(monkeypatch, lambda it: "odd sides" if np.any(np.mod(it.widths, 16)) else None)
    program = str(jax.make_jaxpr(lambda: fused_moe(*LAYER, lora=LORA, backend="narrow"))())
    assert "f32[5,32,16] = pad" in program and "f32[5,32,8]" not in program


def test_more_virtual_experts_than_a_backend_takes(monkeypatch):
    backend = narrow_backend(monkeypatch, lambda it: "too many" if it.num_experts > 9 else None)
    with pytest.raises(ValueError, match=r"once for each adapter.*too many\. Pass fewer adapters"):
        fused_moe(*LAYER, lora=MANY, adapter_ids=ADAPTER_IDS, backend="narrow")

    under_auto, update = registry.Selected(backend, fallback=True), updates_of(MANY)[0]
    product = functools.partial(low_rank_product, under_auto, scale=1.0)
    with pytest.warns(UserWarning, match="They run on the slow xla backend"):
        jax.eval_shape(product, LAYER.x[0], update, np.zeros(16, np.int32))


def test_choose_backend_says_that_the_call_is_unfused():
    reason = choose_backend(LAYER.x, LAYER.experts, backend="xla", lora=LORA).reason
    assert reason.endswith("the call is unfused, as LoRA's products run as GEMMs of their own")


def changed(lora, **factors):
    return {"lora": dataclasses.replace(lora, **factors)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lora": jax.tree.leaves(LORA)}, r"must be a LoRA\(up_a, .*, not list"),
        (changed(LORA, up_b=None), "up_b must be an array, not NoneType"),
        (changed(LORA, down_a=np.zeros((5, 3, 16), np.int8)), "down_a is int8"),
        (changed(LORA, up_a=LORA.up_a[:, :0]), "a rank of at least 1"),
        (changed(LORA, down_b=LORA.down_b.mT), r"down_b has .* \[E, H, r\] = \(5, 32, 3\)"),
        (changed(LORA, up_b=LORA.up_b[:, 0]), r"gated=True, need \[E, 2, I, r\]"),
        (changed(LORA, up_a=LORA.up_a[:4]), r"\(5, 3, 32\) or \[E, 2, r, H\]"),
        (changed(MANY, up_a=LORA.up_a), r"need \[A, E, r, H\] = \(2, 5, 3, 32\)"),
        ({"lora": MANY}, "holds 2 adapters, so adapter_ids must say"),
        ({"adapter_ids": ADAPTER_IDS}, "there is no LoRA"),
        ({"lora": LORA, "adapter_ids": ADAPTER_IDS}, "have no such axis"),
        ({"lora": MANY, "adapter_ids": ADAPTER_IDS[:, 0]}, r"needs \(4, 6\): one for each token"),
        ({"lora": MANY, "adapter_ids": ADAPTER_IDS > 0}, "is bool; it must be integers"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fused_moe(*LAYER, **arguments)


@pytest.mark.parametrize(("scale", "message"), [(jnp.inf, "finite"), (np.ones(2), "is static")])
def test_the_scale_is_a_finite_number(scale, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LoRA(*jax.tree.leaves(LORA), scale)
