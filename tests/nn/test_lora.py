"""`MoE.with_lora` and what follows from it. The backends' side is in tests/backends."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from moe_jax import Activation, MoE
from moe_jax.nn import restore
from moe_jax.parallel import Placement
from tests.cards import on_card
from tests.layers import assert_close, relative_error
from tests.nn.layers import AND_THE_REST, EVERYTHING, abstract_layer, make_layer
from tests.nn.storage import save
from tests.routing.oracle import normal

X = normal(2, 7, 16)
QUICK = {"backend": "reference", "shared_size": 12}
ADAPTER_IDS = np.int32([[0, 1, -1, 1, 2, 0, 1]] * 2)
run = jax.jit(lambda layer, **arguments: layer(X, **arguments))


def with_lora(layer, rank=3, **options):
    return layer.with_lora(rank, **options, rngs=nnx.Rngs(1))


def trained(layer, **options):
    """A copy with factors whose every value is nonzero."""
    adapted = nnx.eval_shape(lambda layer: with_lora(layer, alpha=2, **options), layer)
    rng = np.random.default_rng(1)
    draw = lambda leaf: rng.normal(scale=0.4, size=leaf.shape).astype(leaf.dtype)  # noqa: E731
    nnx.update(adapted, nnx.state(layer), jax.tree.map(draw, nnx.state(adapted, nnx.LoRAParam)))
    return adapted


def arrays(layer, *kinds):
    return nnx.to_pure_dict(nnx.state(layer, *kinds))


def shapes(layer, *kinds):
    return {name: array.shape for name, array in arrays(layer, *kinds).items()}


def test_a_new_adapter_changes_nothing_and_is_all_that_trains():
    layer = make_layer(**QUICK)
    placed = jax.jit(MoE.with_placement)(layer, Placement.initial(6, spare=2))
    adapted = jax.jit(lambda layer: with_lora(layer, alpha=6))(placed)
    before, start = arrays(adapted), np.asarray(adapted.lora_up_a[...])
    optimizer = nnx.Optimizer(adapted, optax.adam(0.02), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(layer, optimizer):
        loss = lambda layer: jnp.mean((layer(X) - X) ** 2)  # noqa: E731
        value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(layer)
        optimizer.update(layer, grads)
        return value

    losses = [step(adapted, optimizer) for _ in range(20)]

    assert relative_error(losses[0], np.mean((run(layer) - X) ** 2)) < 1e-5
    assert losses[-1] < losses[0] / 2
    changed = {
        name for name, new in arrays(adapted).items() if np.any(new != np.array(before[name]))
    }
    assert changed == {*shapes(adapted, nnx.LoRAParam)} == {*before} - {*arrays(placed)}
    assert adapted.lora_scale == 2 and 0.24 < np.abs(start).max() <= 16**-0.5
    np.testing.assert_array_equal(start[6:], start[:2])


def test_the_factors_have_the_documented_shapes():
    layer = abstract_layer(latent_size=10, shared_size=12, param_dtype=jnp.bfloat16)
    adapted = nnx.eval_shape(lambda layer: with_lora(layer, adapters=5), layer)
    assert shapes(adapted, nnx.LoRAParam) == {
        "lora_up_a": (5, 6, 3, 10),
        "lora_up_b": (5, 6, 2, 8, 3),
        "lora_down_a": (5, 6, 3, 8),
        "lora_down_b": (5, 6, 10, 3),
        "shared_lora_up_a": (5, 2, 3, 16),
        "shared_lora_up_b": (5, 2, 12, 3),
        "shared_lora_down_a": (5, 3, 12),
        "shared_lora_down_b": (5, 16, 3),
    }
    assert adapted.lora_up_a.dtype == jnp.float32 and adapted.lora_scale == 1
    assert shapes(nnx.eval_shape(lambda it: it.with_adapter(None), adapted)) == shapes(layer)


@pytest.mark.parametrize(
    "options",
    [EVERYTHING | AND_THE_REST, {"activation": Activation("relu2", gated=False)}],
    ids=["everything", "not gated"],
)
def test_merging_keeps_the_output_and_leaves_the_released_state(options):
    layer = make_layer(**options | QUICK)
    adapted = trained(layer)

    merged = jax.jit(MoE.merged)(adapted)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_close(run(adapted), run(merged), 1e-5)
    assert shapes(merged) == shapes(layer)
    update = adapted.lora_down_b[...][4] @ adapted.lora_down_a[...][4] * 2 / 3
    assert_close(merged.w2[...][4], layer.w2[...][4] + update, 1e-6)


def test_a_shared_expert_that_was_taken_out_gets_no_factors():
    layer = abstract_layer(**QUICK)
    layer.shared_w13 = None
    assert shapes(nnx.eval_shape(lambda it: with_lora(it).merged(), layer)) == shapes(layer)
    assert nnx.eval_shape(with_lora, layer).shared_lora_up_a is None


def test_merging_into_quantised_experts_gives_floats_and_says_so():
    adapted = jax.jit(lambda layer: layer.quantized("int8_w8a16"))(trained(make_layer(**QUICK)))

    with pytest.warns(UserWarning, match="turns the int8_w8a16 experts into float32"):
        merged = jax.jit(MoE.merged)(adapted)

    assert type(merged.w13) is type(merged.shared_w2) is nnx.Param
    assert_close(run(merged), run(adapted), 1e-5)
    assert len(shapes(nnx.eval_shape(MoE.dequantized, adapted), nnx.LoRAParam)) == 8


def test_each_token_takes_its_adapter_wherever_the_experts_are_placed():
    layer = make_layer(**QUICK)
    many = trained(layer, adapters=2)
    placed = jax.jit(MoE.with_placement)(many, Placement.of(np.int32([5, 3, 0, 1, 2, 4, 3]), 6))

    y = run(placed, adapter_ids=ADAPTER_IDS)

    alone = [run(jax.jit(MoE.merged)(many.with_adapter(index))) for index in (0, 1)]
    expected = np.select([ADAPTER_IDS[..., None] == index for index in (0, 1)], alone, run(layer))
    assert_close(y, expected, 1e-5)
    assert relative_error(*alone) > 0.5


def test_a_prepared_layer_gives_the_factors_gradients_in_float32():
    adapted = nnx.eval_shape(with_lora, abstract_layer(**QUICK, dtype=jnp.bfloat16))
    grad = nnx.grad(lambda layer: layer(X).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        grads = nnx.eval_shape(lambda layer: grad(layer.prepared()), adapted)
    assert [leaf.dtype for leaf in jax.tree.leaves(grads)] == [jnp.float32] * 8


def test_the_factors_alone_can_be_saved_and_restored(tmp_path):
    adapted = trained(make_layer(**QUICK))
    save(tmp_path / "lora", nnx.state(adapted, nnx.LoRAParam))

    def target(rank):
        layer = nnx.eval_shape(lambda layer: with_lora(layer, rank), abstract_layer(**QUICK))
        return nnx.state(layer, nnx.LoRAParam)

    opened = restore(tmp_path / "lora", target(3))

    assert_close(nnx.to_pure_dict(opened), arrays(adapted, nnx.LoRAParam), 0)
    with pytest.raises(ValueError, match=r"lora_down_a\.value is stored as float32"):
        restore(tmp_path / "lora", target(4))


def test_under_linen_the_factors_are_a_collection_of_their_own():
    module = nnx.bridge.to_linen(
        lambda rngs: MoE(16, 8, 6, 2, **QUICK, rngs=rngs).with_lora(3, rngs=rngs)
    )
    variables = jax.eval_shape(module.init, jax.random.key(0), X)
    assert len(variables["LoRAParam"]) == 8 and len(variables["params"]) == 5
    assert jax.eval_shape(module.apply, variables, X).shape == X.shape


def test_a_batch_invariant_layer_refuses_more_adapters_than_are_fused():
    layer = abstract_layer(batch_invariant=True, dtype=jnp.bfloat16)
    adapted = nnx.eval_shape(lambda layer: with_lora(layer, adapters=65), layer)
    with on_card("NVIDIA H100"), pytest.raises(ValueError, match=r"65 adapters .* Pass fewer"):
        jax.eval_shape(lambda layer: layer(X, adapter_ids=ADAPTER_IDS), adapted)


@pytest.mark.parametrize(
    ("adapters", "misuse", "message"),
    [
        (0, lambda layer: with_lora(layer, 0), "rank=0 must be at least 1"),
        (0, lambda layer: with_lora(layer, adapters=0), "adapters=0 must be at least 1"),
        (0, lambda layer: with_lora(layer, alpha=np.nan), "alpha=nan must be finite"),
        (0, lambda layer: layer(X, adapter_ids=ADAPTER_IDS), "there is no LoRA"),
        (None, lambda layer: layer(X, adapter_ids=ADAPTER_IDS), "have no such axis"),
        (None, with_lora, "has LoRA factors already"),
        (2, lambda layer: layer(X), "holds 2 adapters, so adapter_ids must say"),
        (2, lambda layer: layer.with_adapter(2), "not among the 2 adapters"),
        (2, MoE.merged, r"with_adapter\(index\).merged\(\)"),
    ],
)
def test_misuse_is_refused(adapters, misuse, message):
    def attempt():
        layer = MoE(16, 8, 6, 2, rngs=nnx.Rngs(0))
        misuse(layer if adapters == 0 else with_lora(layer, adapters=adapters))

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(attempt)
