"""The same block, stored in the other ways that makers and quantisers store it."""

import numpy as np
import pytest

from tests.checkpoints.folders import Checkpoint, assert_same_layer, worst_token_error


def renamed(checkpoint, old, new):
    assert all(old in name for name in checkpoint.tensors)
    checkpoint.tensors = {name.replace(old, new): t for name, t in checkpoint.tensors.items()}
    return checkpoint


@pytest.mark.parametrize(
    ("name", "old", "new", "number"),
    [
        ("deepseek_v3", "layers.3.", "layers.4.", 4),
        ("glm_moe_dsa", "layers.3.", "layers.5.", 5),
        ("deepseek_v4", "model.layers.3.", "mtp.0.", 4),
        ("qwen3_next", "model.layers.1.", "mtp.layers.0.", 4),
        ("nemotron_h", "backbone.layers.1.", "mtp.layers.1.", 5),
        ("hy_v4", "layers.3.", "mtp_layers.0.", 4),
    ],
)
def test_draft_layers_count_on_from_the_last_layer(name, old, new, number, tmp_path):
    checkpoint = renamed(Checkpoint.named(name), old, new)
    assert_same_layer(checkpoint.load(tmp_path, layer=number), name)
    with pytest.raises(ValueError, match=f"no layer 6.* 0 to 3, and draft layers {number}"):
        checkpoint.load(tmp_path, layer=6)


def test_a_draft_layer_without_experts_is_no_moe_layer(tmp_path):
    checkpoint = Checkpoint.named("deepseek_v3")
    checkpoint.tensors["model.layers.4.mlp.gate_proj.weight"] = np.ones((6, 16))
    with pytest.raises(ValueError, match=r"no layer 4.* 0 to 3\.$"):
        checkpoint.load(tmp_path, layer=4)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "llama4", "openai_privacy_filter"])
def test_stacks_that_come_either_way_round(name, tmp_path):
    """In the first, gate and up together are square, and only down shows the way."""
    checkpoint = Checkpoint.named(name)
    checkpoint.tensors = {
        key: tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor
        for key, tensor in checkpoint.tensors.items()
    }
    assert_same_layer(checkpoint.load(tmp_path), name)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("form", ["{e}.{name}.{field}", "{name}s.{e}.{field}", "{name}.{field}"])
def test_matrices_and_biases_stacked_or_expert_by_expert(form, joined, tmp_path):
    checkpoint, prefix = Checkpoint.named("gpt_oss"), "model.layers.1.mlp.experts."
    for field, end in (("weight", ""), ("bias", "_bias")):
        both, down = (
            checkpoint.tensors.pop(prefix + n + end) for n in ("gate_up_proj", "down_proj")
        )
        halves = {"gate_proj": both[..., 0::2], "up_proj": both[..., 1::2]}
        for name, stack in {
            **({"gate_up_proj": both} if joined else halves),
            "down_proj": down,
        }.items():
            parts = [matrix.T for matrix in stack] if "{e}" in form else [stack]
            for e, part in enumerate(parts):
                checkpoint.tensors[prefix + form.format(e=e, name=name, field=field)] = part
    assert_same_layer(checkpoint.load(tmp_path), "gpt_oss")


@pytest.mark.parametrize(
    ("name", "extras"), [("deepseek_v4", ["bias_vl"]), ("deepseek_v4_hash", ["bias_vl", "bias"])]
)
def test_a_bias_that_no_text_token_meets_is_left_out(name, extras, tmp_path):
    checkpoint = Checkpoint.named(name)
    for extra in extras:
        checkpoint.tensors[f"model.layers.{checkpoint.layer}.ffn.gate.{extra}"] = np.arange(12.0)
    assert_same_layer(checkpoint.load(tmp_path), name)


def test_experts_in_bfloat16_beside_experts_in_float16(tmp_path):
    checkpoint, name = (
        Checkpoint.named("mixtral"),
        "model.layers.1.block_sparse_moe.experts.{}.w2.weight",
    )
    checkpoint.tensors[name.format(5)] = np.full((16, 6), 1 + 2**-10, np.float16)
    stored = [checkpoint.tensors[name.format(e)].astype(np.float32) for e in range(12)]
    np.testing.assert_array_equal(checkpoint.load(tmp_path).experts.w2, stored)


def test_gemmas_dense_mlp_is_no_part_of_the_block(tmp_path):
    checkpoint = Checkpoint.named("gemma4")
    checkpoint.tensors["model.language_model.layers.3.mlp.gate_proj.weight"] = np.ones((6, 8))
    assert_same_layer(checkpoint.load(tmp_path), "gemma4")


def test_a_shared_expert_beside_the_block_is_not_overlooked(tmp_path):
    checkpoint = Checkpoint.named("granitemoeshared")
    checkpoint.config["shared_intermediate_size"] = 0
    with pytest.raises(ValueError, match=r"no place .*layers\.3\.shared_mlp\.input_linear"):
        checkpoint.load(tmp_path)


def test_kimi_k3_follows_its_makers_formula(tmp_path):
    """Transformers has no K3: `kimi_linear` with latent experts, a norm and soft caps."""
    checkpoint, rng = Checkpoint.named("kimi_linear"), np.random.default_rng(0)
    shapes = {
        "gate.weight": (6, 8),
        "gate.e_score_correction_bias": (6,),
        "routed_expert_down_proj.weight": (5, 8),
        "routed_expert_norm.weight": (5,),
        "routed_expert_up_proj.weight": (8, 5),
        **{
            f"experts.{e}.w{n}.weight": (5, 4) if n == 2 else (4, 5)
            for e in range(6)
            for n in (1, 2, 3)
        },
        **{f"shared_experts.{name}_proj.weight": (12, 8) for name in ("gate", "up")},
        "shared_experts.down_proj.weight": (8, 12),
    }
    w = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    checkpoint.tensors = {f"language_model.model.layers.3.block_sparse_moe.{n}": w[n] for n in w}
    checkpoint.config = {
        "model_type": "kimi_k3",
        "text_config": {
            "model_type": "kimi_linear",
            "num_hidden_layers": 4,
            "hidden_size": 8,
            "routed_expert_hidden_size": 5,
            "moe_intermediate_size": 4,
            "num_experts": 6,
            "num_experts_per_token": 2,
            "num_shared_experts": 3,
            "moe_renormalize": True,
            "routed_scaling_factor": 1.5,
            "latent_moe_use_norm": True,
            "rms_norm_eps": 0.1,
            "hidden_act": "situ",
            "activation_situ_beta": 1.5,
            "activation_situ_linear_beta": 2.5,
        },
    }

    def mlp(x, *names):
        gate, up, down = (w[f"{name}.weight"] for name in names)
        g, u = gate @ x, up @ x
        return down @ (1.5 * np.tanh(g / 1.5) / (1 + np.exp(-g)) * 2.5 * np.tanh(u / 2.5))

    def block(x):
        scores = 1 / (1 + np.exp(-w["gate.weight"] @ x))
        chosen = np.argsort(scores + w["gate.e_score_correction_bias"])[-2:]
        latent = w["routed_expert_down_proj.weight"] @ x
        mixed = sum(scores[e] * mlp(latent, *(f"experts.{e}.w{n}" for n in "132")) for e in chosen)
        mixed *= 1.5 / scores[chosen].sum()
        normed = w["routed_expert_norm.weight"] * mixed / np.sqrt(np.mean(mixed**2) + 0.1)
        shared = mlp(x, *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")))
        return w["routed_expert_up_proj.weight"] @ normed + shared

    expected = checkpoint.expected
    expected["y"] = np.apply_along_axis(block, -1, expected["x"].astype(np.float64))
    assert worst_token_error(checkpoint.load(tmp_path), expected) < 1e-4
