"""Checkpoints that each format's own package wrote, and altered copies of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax.nn import MoE, QuantizedWeights
from tests.checkpoints.folders import QUANTIZED, Checkpoint
from tests.layers import relative_error

SCHEMES = {
    "fp8_block": "fp8_block",
    "deepseek_v4": "mxfp4",
    "ct_fp8_static": "fp8_tensor",
    "ct_fp8_channel": "fp8_channel",
    "ct_fp8_block": "fp8_block",
    "ct_int8": "int8_channel",
    "ct_w8a16": "int8_w8a16",
    "ct_w4a16": "int4_w4a16",
    "ct_w4a16_asym": "int4_w4a16",
    "ct_mxfp4": "mxfp4",
    "gptq": "int4_w4a16",
    "gptq_asym": "int4_w4a16",
    "gptq_int8": "int8_w8a16",
    "awq": "int4_w4a16",
    "gpt_oss": "mxfp4",
    "ct_nvfp4": "nvfp4",
    "ct_w4a8": "int4_w4a16",  # Its activations are int8, which no scheme pairs with 4 bits.
    "ct_w4afp8": "int4_w4a8",
    "ct_mxfp4_fp8": "mxfp4_w4a8",
    "ct_by_target": "int4_w4a16",
    "gptqmodel_asym": "int4_w4a16",
    "gptqmodel_ordered": "int4_w4a16",
    "gptqmodel_dynamic": "int8_w8a16",  # Gate has 4 bits, but shares an array with up.
    "auto_round": "int4_w4a16",
    "auto_round_asym": "int4_w4a16",
    "modelopt_fp8": "fp8_tensor",
    "modelopt_mxfp4_fp8": "mxfp4_w4a8",
    "modelopt_nvfp4": "nvfp4",
    "modelopt_stacked_fp8": "fp8_tensor",
    "modelopt_stacked_nvfp4": "nvfp4",
}
MLP = "model.layers.0.mlp."
W1 = "model.layers.0.block_sparse_moe.experts.1.w1."

call = jax.jit(lambda layer, x: layer(x))


def named(name):
    return Checkpoint.named(name, root=QUANTIZED)


def dequantized(layer):
    """The same layer with plain weights, whose activations are therefore not rounded."""
    layer = nnx.clone(layer)
    for variable in vars(layer).values():
        if isinstance(variable, QuantizedWeights):
            variable.set_value(variable.get_value().to_dense())
    return layer


def assert_same_experts(layer, name):
    other = MoE.from_pretrained(QUANTIZED / name, layer=0)
    jax.tree.map(np.testing.assert_array_equal, layer.experts, other.experts)


def group_of(checkpoint):
    return checkpoint.config["quantization_config"]["config_groups"]["group_0"]


@pytest.mark.parametrize("name", sorted(folder.name for folder in QUANTIZED.iterdir()))
def test_the_weights_are_those_that_the_formats_package_reads(name):
    expected = named(name).expected
    layer = MoE.from_pretrained(QUANTIZED / name, layer=0)

    assert layer.experts.scheme == SCHEMES[name]
    assert layer.shared_w13 is None or isinstance(layer.shared_w13, QuantizedWeights)
    y = jax.jit(lambda layer, x: dequantized(layer)(x))(layer, expected["x"])
    assert relative_error(y, expected["y"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("fp8_block", 1e-2, 6e-2),
        ("ct_w4afp8", 1e-2, 6e-2),
        *((name, 0, 1e-5) for name in ("awq", "gpt_oss", "gptqmodel_ordered", "modelopt_nvfp4")),
    ],
)
def test_the_layer_runs_on_its_quantised_experts(name, least, most):
    expected = named(name).expected
    y = call(MoE.from_pretrained(QUANTIZED / name, layer=0, dtype=jnp.float32), expected["x"])
    assert least <= relative_error(y, expected["y"]) < most


def test_the_static_input_scale_is_the_largest_of_the_experts():
    tensors = named("ct_fp8_static").tensors
    experts = MoE.from_pretrained(QUANTIZED / "ct_fp8_static", layer=0).experts
    for matrices, parts in (experts.w13, ("gate", "up")), (experts.w2, ("down",)):
        names = [f"{MLP}experts.{e}.{part}_proj.input_scale" for e in range(3) for part in parts]
        assert (matrices.input_scale == max(tensors[name] for name in names)).all()


def test_per_tensor_fp8_under_its_older_method_name(tmp_path):
    checkpoint = named("ct_fp8_static")
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    checkpoint.config["quantization_config"] = settings
    assert_same_experts(checkpoint.load(tmp_path), "ct_fp8_static")


def test_exponents_stored_as_plain_bytes(tmp_path):
    resaved = named("deepseek_v4").load(tmp_path)
    layer = MoE.from_pretrained(QUANTIZED / "deepseek_v4", layer=0)
    jax.tree.map(np.testing.assert_array_equal, resaved, layer)


def test_gptq_v2_stores_zero_points_as_they_are(tmp_path):
    checkpoint = named("gptq_asym")
    checkpoint.config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    for name, words in checkpoint.tensors.items():
        if name.endswith("qzeros"):
            checkpoint.tensors[name] = words + 0x11111111
    assert_same_experts(checkpoint.load(tmp_path), "gptq_asym")


def test_weight_only_int8_that_is_not_packed(tmp_path):
    checkpoint = named("ct_int8")
    w8a8 = checkpoint.load(tmp_path / "w8a8").experts
    group_of(checkpoint)["input_activations"] = None
    w8a16 = checkpoint.load(tmp_path / "w8a16").experts
    assert w8a16.scheme == "int8_w8a16"
    np.testing.assert_array_equal(w8a16.w13.to_dense(), w8a8.w13.to_dense())


def stacked_and_joined(name):
    """A Mixtral fixture in the layout that transformers has in memory."""
    checkpoint, prefix = named(name), "model.layers.0.block_sparse_moe.experts."
    for field, ending in ("weight", ""), ("weight_scale", "_scale"):
        for stack, parts in ("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",)):
            matrices = [
                np.concatenate([checkpoint.tensors.pop(f"{prefix}{e}.{w}.{field}") for w in parts])
                for e in range(3)
            ]
            checkpoint.tensors[prefix + stack + ending] = np.stack(matrices)
    return checkpoint


def test_stacked_experts_with_gate_and_up_joined(tmp_path):
    assert_same_experts(stacked_and_joined("ct_fp8_channel").load(tmp_path), "ct_fp8_channel")


def test_a_block_that_spans_gate_and_up_is_dequantised(tmp_path):
    checkpoint = stacked_and_joined("ct_fp8_block")
    (name,) = (name for name in checkpoint.tensors if name.endswith("gate_up_proj_scale"))
    scales = checkpoint.tensors[name] = checkpoint.tensors[name][:, :1]
    codes = checkpoint.tensors[name.removesuffix("_scale")].astype(np.float32)

    with pytest.warns(UserWarning, match="gate_up_proj exactly, so they are dequantised"):
        experts = checkpoint.load(tmp_path).experts

    expected = codes * scales.repeat(128, axis=-1)[..., :144]
    np.testing.assert_array_equal(experts.w13, expected.reshape(3, 2, 16, 144))
    assert experts.w2.scheme == "fp8_block"


def test_a_shared_expert_may_be_left_in_floats(tmp_path):
    checkpoint = named("awq")
    plain = dequantized(checkpoint.load(tmp_path / "before"))
    gate, up = np.asarray(plain.shared_w13[...])
    checkpoint.tensors = {k: v for k, v in checkpoint.tensors.items() if "shared_expert." not in k}
    for part, matrix in {"gate": gate, "up": up, "down": np.asarray(plain.shared_w2[...])}.items():
        checkpoint.tensors[f"{MLP}shared_expert.{part}_proj.weight"] = matrix
    y = call(checkpoint.load(tmp_path / "after"), checkpoint.expected["x"])
    assert relative_error(y, checkpoint.expected["y"]) < 1e-5


@pytest.mark.parametrize("name", ["ct_w4a16", "ct_fp8_channel"])
def test_a_quantised_router_is_dequantised_unless_it_rounds_its_input(name, tmp_path):
    checkpoint, router = named(name), "model.layers.0.block_sparse_moe.gate."
    rows = checkpoint.load(tmp_path / "before").experts.w13.to_dense()[1, 0, :3]
    del checkpoint.tensors[router + "weight"]
    for field in "weight", "weight_packed", "weight_scale":
        if W1 + field in checkpoint.tensors:
            checkpoint.tensors[router + field] = checkpoint.tensors[W1 + field][:3]
    if name == "ct_w4a16":
        np.testing.assert_array_equal(checkpoint.load(tmp_path / "after").router[...], rows)
    else:
        with pytest.raises(ValueError, match=r"gate\.weight is fp8_channel"):
            checkpoint.load(tmp_path / "after")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fp8_block", MLP + "experts.1.up_proj.weight_scale_inv"),
        ("fp8_block", MLP + "shared_experts.down_proj.weight_scale_inv"),
        ("ct_fp8_static", MLP + "experts.2.down_proj.input_scale"),
        ("ct_w4a16_asym", MLP + "experts.0.up_proj.weight_zero_point"),
        ("awq", MLP + "experts.1.gate_proj.qzeros"),
        ("gptq", MLP + "experts.1.gate_proj.scales"),
        ("ct_nvfp4", W1 + "weight_global_scale"),
        ("gpt_oss", MLP + "experts.down_proj_scales"),
    ],
)
def test_a_missing_tensor_is_named(name, tensor, tmp_path):
    checkpoint = named(name)
    del checkpoint.tensors[tensor]
    with pytest.raises(ValueError, match=f"lacks .*{tensor}"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "field", "tensor", "complaint"),
    [
        ("gptq_asym", "g_idx", np.arange(64, dtype=np.int32) % 3, "scales for 0 to 1"),
        ("gptq_asym", "qweight", np.ones((6, 32), np.int32), "Other widths"),
        ("auto_round", "qzeros", np.arange(8, dtype=np.int32).reshape(2, 4), "vary, but .* sym"),
        ("ct_w4afp8", "weight", np.full((32, 64), 8, np.int8), "do not fit 4 bits"),
        ("gptq_asym", "bias", np.ones(32, np.float16), "not zero"),
        ("gptq_asym", "scales", np.ones((32, 2), np.float16), r"needs \(2, 32\)"),
        ("ct_w4a16", "weight_shape", np.array([32, 60]), r"\(32, 60\)"),
        ("ct_int8", "weight_zero_point", np.ones((32, 1), np.int8), "not zero"),
        ("ct_nvfp4", "weight_packed", np.ones((32, 32), np.float16), "stored as F16"),
        ("ct_nvfp4", "pre_quant_scale", np.ones(64, np.float32), "no place"),
        ("ct_fp8_channel", "weight", np.ones((32, 64), np.float32), "no place"),
        ("ct_int8", "weight_scale", np.ones((32, 1), np.uint8), "stored as U8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, field, tensor, complaint, tmp_path):
    checkpoint = named(name)
    checkpoint.tensors[W1 + field] = tensor
    with pytest.raises(ValueError, match=complaint) as error:
        checkpoint.load(tmp_path)
    assert W1 + field in str(error.value)


@pytest.mark.parametrize(
    ("name", "path", "value", "complaint"),
    [
        ("fp8_block", "weight_block_size", [0, 32], r"weight_block_size=\[0, 32\]"),
        ("fp8_block", "activation_scheme", "static", "activation_scheme='static'"),
        ("gptq", "rotation", "hadamard", "rotation='hadamard'"),
        ("auto_round", "packing_format", "auto_round:llm_compressor", "llm_compressor"),
        ("auto_round", "act_bits", 8, "act_bits=8"),
        ("awq", "zero_point", None, "zero_point=False"),
        ("gptq", "group_size", 48, "group_size=48"),
        ("gptq", "checkpoint_format", "marlin", "checkpoint_format='marlin'"),
        ("awq", "version", "gemv", "version='gemv'"),
        ("awq", "quant_method", "bitsandbytes", "quantised with bitsandbytes"),
        ("ct_int8", "transform_config", {"config_groups": {}}, "transform_config"),
        ("ct_int8", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("ct_int8", "group.input_activations.dynamic", False, "static int8 per token"),
        ("ct_int8", "group.input_activations.symmetric", False, "asymmetric int8"),
        ("ct_int8", "group.output_activations", {"num_bits": 8}, "output_activations"),
        ("ct_mxfp4", "group.format", "mxfp6-pack-quantized", "mxfp6"),
        ("ct_w4afp8", "group.weights.num_bits", 3, "int3"),
        ("ct_w4a16", "group.weights", [], "must be an object"),
    ],
)
def test_a_variant_that_is_not_supported_is_named(name, path, value, complaint, tmp_path):
    checkpoint = named(name)
    settings = checkpoint.config["quantization_config"]
    *parents, key = path.split(".")
    for parent in parents:
        settings = group_of(checkpoint) if parent == "group" else settings[parent]
    settings[key] = value
    with pytest.raises(ValueError, match=complaint):
        checkpoint.load(tmp_path)
