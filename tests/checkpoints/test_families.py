import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax.checkpoints.families import FAMILIES, REFUSED
from moe_jax.nn import MoE, RouterState
from tests.checkpoints.folders import (
    FIXTURES,
    NAMES,
    Checkpoint,
    assert_same_layer,
    state_of,
    worst_token_error,
)

WITH_TWO_LAYOUTS = [name for name in NAMES if (FIXTURES / name / "stacked.safetensors").exists()]
OTHER_NAMES = {
    "deepseek_ref": "deepseek_v4",
    "kimi_k2": "deepseek_v3",
    "minimax_m3": "minimax_m3_vl",
    "step3p5": "step3p7",
}


def test_every_family_has_a_fixture():
    assert set(FAMILIES) <= {*NAMES, *OTHER_NAMES}


def test_the_manual_names_every_family():
    manual = (FIXTURES.parents[2] / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    assert not [name for name in (*FAMILIES, *REFUSED) if f"`{name}`" not in manual]


@pytest.mark.parametrize(("model_type", "name"), OTHER_NAMES.items())
def test_a_makers_name_for_a_family(model_type, name, tmp_path):
    checkpoint = Checkpoint.named(name)
    checkpoint.config = {**checkpoint.text_config, "model_type": model_type}
    assert_same_layer(checkpoint.load(tmp_path), name)


@pytest.mark.parametrize("name", NAMES)
def test_layer_matches_transformers(name):
    checkpoint = Checkpoint.named(name)
    layer = MoE.from_pretrained(FIXTURES / name, layer=checkpoint.layer)
    assert worst_token_error(layer, checkpoint.expected) < 1e-4


@pytest.mark.parametrize("name", WITH_TWO_LAYOUTS)
def test_transformers_own_layout_gives_the_same_layer(name, tmp_path):
    assert_same_layer(Checkpoint.named(name, "stacked.safetensors").load(tmp_path), name)


@pytest.mark.parametrize("name", NAMES)
def test_the_dense_layers_are_those_of_transformers(name):
    checkpoint = Checkpoint.named(name)
    for layer in set(range(4)) - {checkpoint.layer}:
        # A fixture holds the tensors of one layer only.
        complaint = "no MoE tensors" if layer in checkpoint.moe_layers else f"{layer} is dense"
        with pytest.raises(ValueError, match=complaint):
            MoE.from_pretrained(FIXTURES / name, layer=layer)


@pytest.mark.parametrize(
    ("name", "new_key", "old_spelling"),
    [
        ("deepseek_v4", "mlp_layer_types", {"num_hash_layers": 3}),
        ("deepseek_v4_hash", "mlp_layer_types", {}),
        ("nemotron_h", "layers_block_type", {"hybrid_override_pattern": "ME*-"}),
        ("llama4", "moe_layers", {}),
        ("glm5_next", "mlp_layer_types", {}),
        ("qwen3_moe", "num_local_experts", {"num_experts": 12}),
        ("olmoe", "norm_topk_prob", {}),
        ("qwen3_next", "norm_topk_prob", {}),
        ("gpt_oss", "swiglu_alpha", {}),
        ("mimo_v2_flash", "mlp_layer_types", {"moe_layer_freq": [0, 1, 1, 1]}),
        ("step3p7", "mlp_layer_types", {"moe_layers_enum": "2, 3"}),
        ("step3p7", "n_routed_experts", {"moe_num_experts": 6}),
    ],
)
def test_older_configs_give_the_same_layer(name, new_key, old_spelling, tmp_path):
    checkpoint = Checkpoint.named(name)
    config = checkpoint.text_config
    del config[new_key]
    config.update(old_spelling)
    assert_same_layer(checkpoint.load(tmp_path), name)


def test_a_setting_that_transformers_ignores_is_ignored_aloud(tmp_path):
    checkpoint = Checkpoint.named("deepseek_v2")
    checkpoint.config["norm_topk_prob"] = True
    with pytest.warns(UserWarning, match="norm_topk_prob=True"):
        assert_same_layer(checkpoint.load(tmp_path), "deepseek_v2")


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_twelve_experts_load_alike_however_they_are_packed(stacked, joined, tmp_path):
    checkpoint = Checkpoint.named("gpt_oss")
    prefix = "model.layers.1.mlp.experts."
    interleaved = checkpoint.tensors[prefix + "gate_up_proj"].swapaxes(1, 2)
    gate, up = interleaved[:, 0::2], interleaved[:, 1::2]
    down = checkpoint.tensors[prefix + "down_proj"].swapaxes(1, 2)
    halves = {"gate_proj": gate, "up_proj": up}
    stacks = {"gate_up_proj": np.concatenate([gate, up], axis=1)} if joined else halves

    checkpoint.config = {**Checkpoint.named("mixtral").config, "hidden_size": 8}
    checkpoint.config["intermediate_size"] = 8
    checkpoint.tensors = {"model.layers.1.mlp.gate.weight": np.ones((12, 8), np.float32)}
    for name, stack in {**stacks, "down_proj": down}.items():
        one_by_one = {f"{prefix}{e}.{name}.weight": stack[e] for e in range(12)}
        checkpoint.tensors |= {prefix + name: stack} if stacked else one_by_one

    for layer in checkpoint.load(tmp_path), MoE.from_pretrained(FIXTURES / "gpt_oss", layer=1):
        np.testing.assert_array_equal(layer.experts.w13, np.stack([gate, up], axis=1))
        np.testing.assert_array_equal(layer.experts.w2, down)


@pytest.mark.parametrize("dtype", [None, jnp.float32])
def test_dtype_sets_the_parameters_but_not_the_selection_bias(dtype):
    layer = MoE.from_pretrained(FIXTURES / "deepseek_v3", layer=3, dtype=dtype, backend="xla")

    def dtypes(kind):
        return {leaf.dtype for leaf in jax.tree.leaves(nnx.state(layer, kind))}

    assert dtypes(nnx.Param) == {jnp.dtype(dtype or jnp.bfloat16)}
    assert dtypes(RouterState) == {jnp.dtype(jnp.float32)}
    assert jax.eval_shape(layer, jnp.ones((2, 16))).dtype == (dtype or jnp.float32)
    assert layer.backend == "xla"


def test_a_float32_selection_bias_keeps_every_bit(tmp_path):
    checkpoint = Checkpoint.named("deepseek_v3")
    bias = np.linspace(7, 7.01, 12, dtype=np.float32)
    checkpoint.tensors["model.layers.3.mlp.gate.e_score_correction_bias"] = bias
    layer = checkpoint.load(tmp_path, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(state_of(layer)["selection_bias"], bias)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float16), (jnp.float16, jnp.bfloat16)],
)
def test_no_cast_rounds_the_router_or_its_bias(stored, wanted, tmp_path):
    checkpoint, rng = Checkpoint.named("gpt_oss"), np.random.default_rng(0)
    router, bias = (
        (rng.normal(size=shape) * np.logspace(-9, 0, shape[-1])).astype(stored)
        for shape in [(12, 8), (12,)]
    )
    checkpoint.tensors["model.layers.1.mlp.router.weight"] = router
    checkpoint.tensors["model.layers.1.mlp.router.bias"] = bias

    state = state_of(checkpoint.load(tmp_path, dtype=wanted))

    np.testing.assert_array_equal(state["router"], router, strict=True)
    np.testing.assert_array_equal(state["router_bias"], bias, strict=True)
    assert state["w13"].dtype == state["b2"].dtype == wanted


@pytest.mark.parametrize("name", ["glm4_moe", "qwen4_moe"])
def test_a_switch_set_to_null_is_off(name, tmp_path):
    """These were recorded with the switch off, though it is on by default."""
    checkpoint = Checkpoint.named(name)
    checkpoint.text_config["norm_topk_prob"] = None
    assert_same_layer(checkpoint.load(tmp_path), name)


@pytest.mark.parametrize(
    ("name", "key"),
    [("deepseek_v2_grouped", "n_shared_experts"), ("qwen3_next", "mlp_only_layers")],
)
def test_null_for_none_at_all(name, key, tmp_path):
    checkpoint = Checkpoint.named(name)
    checkpoint.config[key] = None
    assert_same_layer(checkpoint.load(tmp_path), name)


def test_the_settings_around_a_text_config_are_not_its_own(tmp_path):
    checkpoint = Checkpoint.named("qwen3_5_moe")
    del checkpoint.config["text_config"]["hidden_act"]
    checkpoint.config["hidden_act"] = "gelu"
    assert_same_layer(checkpoint.load(tmp_path), "qwen3_5_moe")


def test_no_cast_rounds_the_routers_norm_or_scales(tmp_path):
    checkpoint, rng = Checkpoint.named("gemma4"), np.random.default_rng(0)
    norm, scales = rng.random(8, np.float32), rng.random(6, np.float32)
    checkpoint.tensors["model.language_model.layers.3.router.scale"] = norm
    checkpoint.tensors["model.language_model.layers.3.router.per_expert_scale"] = scales

    state = state_of(checkpoint.load(tmp_path, dtype=jnp.bfloat16))

    np.testing.assert_array_equal(state["router_norm"], norm)
    np.testing.assert_array_equal(state["expert_scale"], scales)
