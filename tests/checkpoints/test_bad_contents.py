import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.nn import MoE
from tests.checkpoints.folders import FIXTURES, Checkpoint

BLOCK = "model.layers.3.mlp."


@pytest.mark.parametrize(
    "name",
    [
        "experts.10.up_proj.weight",
        "experts.0.down_proj.weight",
        "gate.weight",
        "gate.e_score_correction_bias",
        "shared_experts.up_proj.weight",
    ],
)
def test_a_missing_tensor_is_named(name, tmp_path):
    checkpoint = Checkpoint.named("deepseek_v3")
    del checkpoint.tensors[BLOCK + name]
    with pytest.raises(ValueError, match=f"lacks {BLOCK}{name}"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        ("experts.12.up_proj.weight", np.ones((4, 16)), "no place .*: {}"),
        ("experts.3.up_proj.bias", np.ones(4), "no place .*: {}"),
        ("experts.3.up_proj.weight_scale_inv", np.ones(1), "no place .*: {}"),
        ("experts.gate_up_proj", np.ones((12, 8, 16)), "no place .*: {}"),
        ("experts.3.up_proj.weight", np.ones((16, 4)), r"{} has shape \(16, 4\).*\(4, 16\)"),
        ("experts.3.up_proj.weight", np.ones((4, 16), np.int8), "{} is stored as I8"),
        ("experts.3.up_proj.weight", np.ones((4, 16), jnp.float8_e4m3fn), "{} .* F8_E4M3"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor, complaint, tmp_path):
    checkpoint = Checkpoint.named("deepseek_v3")
    checkpoint.tensors[BLOCK + name] = tensor
    with pytest.raises(ValueError, match=complaint.format(BLOCK + name)):
        checkpoint.load(tmp_path)


def test_a_layer_stored_twice(tmp_path):
    checkpoint = Checkpoint.named("deepseek_v3")
    checkpoint.tensors["layers.3.ffn.gate.weight"] = np.ones((12, 16))
    with pytest.raises(ValueError, match="stored more than once"):
        checkpoint.load(tmp_path)


def test_a_hash_table_that_names_no_expert(tmp_path):
    checkpoint = Checkpoint.named("deepseek_v4_hash")
    (name,) = (name for name in checkpoint.tensors if name.endswith("tid2eid"))
    checkpoint.tensors[name] = checkpoint.tensors[name] + 1
    with pytest.raises(ValueError, match="tid2eid holds ids from 1 to 12"):
        checkpoint.load(tmp_path)


def test_weights_that_overflow_float16(tmp_path):
    checkpoint = Checkpoint.named("deepseek_v3")
    checkpoint.tensors[BLOCK + "shared_experts.down_proj.weight"] = np.full((16, 4), 1e5)
    with pytest.raises(ValueError, match=r"down_proj\.weight .* too large for float16"):
        checkpoint.load(tmp_path, dtype=jnp.float16)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("mixtral", {"model_type": "llama"}, "'llama'.*Known: .*deepseek_v2"),
        ("mixtral", {"model_type": None}, "lacks 'model_type'"),
        ("mixtral", {"num_local_experts": None}, "lacks 'num_local_experts'"),
        ("mixtral", {"num_experts": 8}, "must agree"),
        ("mixtral", {"hidden_size": "16"}, "hidden_size='16'; it must be"),
        ("mixtral", {"hidden_size": 0}, "hidden_size=0"),
        ("mixtral", {"num_experts_per_tok": 13}, "top_k=13"),
        ("mixtral", {"hidden_act": "mish"}, "'mish'.*Known: silu"),
        ("mixtral", {"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ("llama4", {"quantization_config": {"quant_method": "quark"}}, "quantised with quark"),
        ("olmoe", {"norm_topk_prob": "false"}, "norm_topk_prob='false'"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method='noaux_tc'"),
        ("deepseek_v3", {"routed_scaling_factor": None}, "'routed_scaling_factor' .it is null"),
        ("deepseek_v3", {"routed_scaling_factor": 10**400}, "routed_scaling_factor=1.* finite"),
        ("deepseek_v3", {"routed_scaling_factor": 1e39}, "routed_scaling_factor=1e.39.* finite"),
        ("deepseek_v3", {"first_k_dense_replace": None}, "'first_k_dense_replace' .it is null"),
        ("deepseek_v4", {"swiglu_limit": None}, "'swiglu_limit' .it is null"),
        ("qwen3_moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers=.*whole number"),
        ("deepseek_v3", {"n_group": 5}, "num_groups=5"),
        ("nemotron_h", {"moe_latent_size": 8}, "lacks .*fc1_latent_proj"),
        ("mixtral", {"model_type": "zaya"}, "'zaya', which is not supported: it has a router"),
        ("mellum", {"mlp_layer_types": ["sparse"]}, "each of the 4 layers needs one of"),
        ("mellum", {"mlp_layer_types": ["spares"] * 4}, "each of the 4 layers needs one of"),
        ("hunyuan_v1_moe", {"moe_topk": [1, 2, 3]}, "moe_topk=.* a value for each layer"),
        ("kimi_linear", {"norm_topk_prob": True, "moe_renormalize": False}, "must agree"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "weight_on_input=True"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok=3. Known: 2"),
    ],
)
def test_a_bad_config_is_named(name, changes, complaint, tmp_path):
    checkpoint = Checkpoint.named(name)
    checkpoint.config |= changes
    with pytest.raises(ValueError, match=complaint):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"layer": 0}, ValueError, "Layer 0 is dense.*MoE layers are: 3"),
        ({"layer": 4}, ValueError, "no layer 4.* 0 to 3"),
        ({"layer": -1}, ValueError, "no layer -1"),
        ({"layer": "3"}, TypeError, "layer='3'"),
        ({"dtype": jnp.int8}, TypeError, "dtype is int8"),
        ({"dtype": jnp.float8_e4m3fn}, TypeError, "dtype is float8_e4m3fn"),
        ({"backend": "cutlass"}, ValueError, "cutlass"),
    ],
)
def test_a_bad_argument_is_named(options, error, complaint):
    with pytest.raises(error, match=complaint):
        MoE.from_pretrained(FIXTURES / "deepseek_v3", **{"layer": 3, **options})


def test_a_mesh_without_the_expert_axis_is_refused():
    with pytest.raises(ValueError, match="no axis 'expert'"):
        MoE.from_pretrained(FIXTURES / "mixtral", layer=1, mesh=jax.make_mesh((1,), ("data",)))
