"""Quantised checkpoints whose writers, modules or configs disagree."""

import copy
import json
import time

import jax
import ml_dtypes
import numpy as np
import pytest

from moe_jax import dequantize
from moe_jax.checkpoints.files import open_files
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.nn import MoE
from tests.checkpoints.folders import QUANTIZED
from tests.checkpoints.test_quantized import assert_same_experts, call, group_of, named
from tests.layers import normal, relative_error

EXPERTS = "model.layers.0.block_sparse_moe.experts."


def experts_of(name):
    return MoE.from_pretrained(QUANTIZED / name, layer=0).experts


def settings_of(checkpoint):
    return checkpoint.config["quantization_config"]


def set_zero_points(checkpoint, word):
    for name, words in list(checkpoint.tensors.items()):
        if name.endswith("qzeros"):
            checkpoint.tensors[name] = np.full(words.shape, word, np.uint32).view(np.int32)


def replace_module(checkpoint, module, tensors):
    """Take a module's tensors from among others."""
    kept = {name: t for name, t in checkpoint.tensors.items() if not name.startswith(module)}
    checkpoint.tensors = kept | {name: t for name, t in tensors.items() if name.startswith(module)}


def test_gptqmodels_fixture_has_zero_points_that_borrow():
    assert (experts_of("gptqmodel_asym").w2.zero_points[:, :, 2] == 0).all()


def test_autogptqs_zero_point_of_0_is_read_as_autogptq_reads_it(tmp_path):
    checkpoint = named("gptq_asym")
    words = checkpoint.tensors[EXPERTS + "0.w2.qzeros"].copy()
    words[0, 0] |= -1 << 20  # What its packing does with the sixth row's.
    checkpoint.tensors[EXPERTS + "0.w2.qzeros"] = words
    expected = np.array(experts_of("gptq_asym").w2.zero_points)
    expected[0, 0, 5:8] = 0

    with pytest.warns(UserWarning, match=r"0\.w2\.qzeros shows AutoGPTQ's fault"):
        np.testing.assert_array_equal(checkpoint.load(tmp_path).experts.w2.zero_points, expected)


@pytest.mark.parametrize("word", [0x88888888, 0, None])
def test_a_symmetric_files_zero_points_are_the_middle_however_they_are_stored(word, tmp_path):
    checkpoint = named("gptq")
    if word is None:
        checkpoint.tensors = {k: v for k, v in checkpoint.tensors.items() if "qzeros" not in k}
    else:
        set_zero_points(checkpoint, word)
    assert_same_experts(checkpoint.load(tmp_path), "gptq")


def test_a_symmetric_module_among_asymmetric_ones_may_store_the_middle(tmp_path):
    checkpoint = named("auto_round")
    settings_of(checkpoint)["extra_config"] = {"lm_head": {"sym": False}}
    set_zero_points(checkpoint, 0x88888888)
    actual, expected = checkpoint.load(tmp_path).experts, experts_of("auto_round")
    np.testing.assert_array_equal(actual.w2.to_dense(), expected.w2.to_dense())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq_asym", {"sym": None}),
        ("gptq_asym", {"bits": 8}),
        ("gptq_int8", {"bits": 3}),
        ("gptqmodel_ordered", {"group_size": 128, "desc_act": False}),
        ("gptqmodel_dynamic", {"dynamic": {"+:(.*)*(.*)*#": {"sym": False}, "-:y": {}}}),
        ("awq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
        ("ct_fp8_channel", {"quant_method": "fp8"}),
        ("ct_fp8_static", {"quant_method": "modelopt", "quant_algo": "FP8"}),
    ],
)
def test_the_tensors_show_what_the_config_gets_wrong_or_leaves_out(name, changes, tmp_path):
    checkpoint = named(name)
    settings_of(checkpoint).update(changes)
    assert_same_experts(checkpoint.load(tmp_path), name)


def test_nvidias_copy_of_an_fp8_model_still_calls_itself_fp8(tmp_path):
    checkpoint = named("modelopt_nvfp4")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    checkpoint.config["quantization_config"] = settings
    assert_same_experts(checkpoint.load(tmp_path), "modelopt_nvfp4")


def test_settings_in_a_file_of_their_own(tmp_path):
    checkpoint = named("gptq")
    settings = checkpoint.config.pop("quantization_config")
    with pytest.raises(
        ValueError, match=r"qweight is stored as I32, but config\.json has no quant"
    ):
        checkpoint.load(tmp_path)
    del settings["quant_method"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), "utf-8")
    assert_same_experts(checkpoint.load(tmp_path), "gptq")


def test_modelopts_entry_for_all_of_a_layers_experts(tmp_path):
    def load(algorithm):
        layers = {EXPERTS.rstrip("."): {"quant_algo": algorithm}}
        settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings), "utf-8")
        return named("modelopt_mxfp4_fp8").load(tmp_path).experts

    assert load("MXFP4").scheme == "mxfp4"
    assert load("W4A8_MXFP4_FP8").scheme == "mxfp4_w4a8"
    with pytest.raises(ValueError, match="quant_algo='W4A8_AWQ'"):
        load("W4A8_AWQ")


def test_each_layer_follows_its_own_group(tmp_path):
    checkpoint, wide = named("ct_w4a16"), named("ct_w8a16")
    checkpoint.config["num_hidden_layers"] = 2
    checkpoint.tensors |= {k.replace("layers.0", "layers.1"): v for k, v in wide.tensors.items()}
    group_of(checkpoint)["targets"] = [r"re:model\.layers\.0\..*experts.*"]
    second = group_of(wide) | {"targets": [r"re:model\.layers\.1\..*experts.*"]}
    settings_of(checkpoint)["config_groups"] |= {"b": second, "c": group_of(named("ct_fp8_block"))}

    assert_same_experts(checkpoint.load(tmp_path), "ct_w4a16")
    assert_same_experts(checkpoint.load(tmp_path, layer=1), "ct_w8a16")


def with_rounding_for(targets):
    """Groups that differ only in their activations, of which the tensors show nothing."""
    checkpoint = named("ct_w4a16")
    rounding = copy.deepcopy(group_of(checkpoint)) | {"targets": targets}
    rounding["input_activations"] = group_of(named("ct_w4afp8"))["input_activations"]
    settings_of(checkpoint)["config_groups"]["rounding"] = rounding
    return checkpoint


@pytest.mark.parametrize(
    "targets", [[r"re:(?!.*w[13]$).*experts"], [f"{EXPERTS}{e}.w2" for e in range(3)]]
)
def test_targets_decide_between_groups_that_the_tensors_fit(targets, tmp_path):
    experts = with_rounding_for(targets).load(tmp_path).experts
    assert (experts.w13.scheme, experts.w2.scheme) == ("int4_w4a16", "int4_w4a8")


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [("(.*)*(.*)*#", "over 2 seconds"), ("(", "unterminated"), ("(?:.?){4000000000}#", "")],
)
def test_a_pattern_cannot_hang_the_loader(pattern, complaint, tmp_path):
    folder, start = with_rounding_for([f"re:{pattern}"]).save(tmp_path), time.monotonic()
    with pytest.raises(ValueError, match=f"patterns among the targets .*{complaint}"):
        MoE.from_pretrained(folder, layer=0)
    assert time.monotonic() - start < 10


def test_w13_and_w2_keep_their_own_bits():
    layer = MoE.from_pretrained(QUANTIZED / "ct_by_target", layer=0)
    expected = named("ct_by_target").expected
    assert (layer.experts.w13.bits, layer.experts.w2.bits) == (4, 8)
    assert relative_error(call(layer, expected["x"]), expected["y"]) < 1e-5


def test_one_expert_with_other_bits_groups_and_order_widens_the_rest_exactly(tmp_path):
    checkpoint, donor = named("gptq_asym"), named("gptq_int8")
    ids = checkpoint.tensors[EXPERTS + "0.w1.g_idx"] = np.arange(64, dtype=np.int32) % 2
    expected = np.array(checkpoint.load(tmp_path / "ordered").experts.w13.to_dense())
    assert (ids != np.arange(64) // 32).any()
    expected[1, 1] = experts_of("gptq_int8").w13.to_dense()[1, 1]
    replace_module(checkpoint, EXPERTS + "1.w3.", donor.tensors)

    w13 = checkpoint.load(tmp_path / "mixed").experts.w13

    assert (w13.scheme, w13.block) == ("int8_w8a16", (1, 32))
    np.testing.assert_array_equal(w13.to_dense(), expected)


def test_floats_beside_codes(tmp_path):
    checkpoint, plain = named("ct_mxfp4"), jax.device_get(dequantize(experts_of("ct_mxfp4")))
    floats = {f"{EXPERTS}{e}.w2.weight": plain.w2[e] for e in range(3)}
    for name in floats:
        replace_module(checkpoint, name.removesuffix("weight"), floats)
    layer = checkpoint.load(tmp_path / "down")
    assert (layer.experts.w13.scheme, layer.experts.w2.dtype) == ("mxfp4", np.float32)
    assert relative_error(call(layer, checkpoint.expected["x"]), checkpoint.expected["y"]) < 1e-5

    replace_module(checkpoint, EXPERTS + "1.w1.", {EXPERTS + "1.w1.weight": plain.w13[1, 0]})
    with pytest.warns(UserWarning, match="dequantised"):
        np.testing.assert_array_equal(checkpoint.load(tmp_path / "gate").experts.w13, plain.w13)


def test_older_compressed_tensors_with_an_order_and_unpacked_zero_points(tmp_path):
    checkpoint, module = named("ct_w4a16"), EXPERTS + "0.w1."
    w13 = experts_of("ct_w4a16").w13
    scales = checkpoint.tensors[module + "weight_scale"]
    steps = np.rint(w13.to_dense()[0, 0] / scales.repeat(32, axis=1))
    ids = np.random.default_rng(0).permutation(64).astype(np.int32) // 32
    zeros = np.random.default_rng(1).integers(-8, 8, scales.shape, np.int8)
    checkpoint.tensors |= {module + "weight_g_idx": ids, module + "weight_zero_point": zeros}
    checkpoint.tensors[EXPERTS + "1.w1.weight_g_idx"] = np.full(64, -1, np.int32)

    dense = checkpoint.load(tmp_path).experts.w13.to_dense()

    np.testing.assert_allclose(dense[0, 0], (steps - zeros[:, ids]) * scales[:, ids], rtol=1e-6)
    np.testing.assert_array_equal(dense[1:], w13.to_dense()[1:])


def test_fp8_blocks_in_stacks_of_inputs_by_outputs(tmp_path):
    """As Qwen3-VL publishes them. The grids of scales are square, so shapes cannot tell."""
    checkpoint, block = named("modelopt_stacked_fp8"), "model.layers.0.feed_forward."
    checkpoint.config |= {"hidden_size": 256, "intermediate_size": 256}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    checkpoint.config["quantization_config"] = settings
    names = ["router", *(f"shared_expert.{part}_proj" for part in ("gate", "up", "down"))]
    floats = {f"{block}{name}.weight": normal(0, (256, 256)) for name in names}
    checkpoint.tensors = floats | {block + "router.weight": normal(0, (2, 256))}
    expected = {}
    for name, outputs in ("gate_up_proj", 512), ("down_proj", 256):
        codes = normal(1, (2, 256, outputs)).astype(ml_dtypes.float8_e4m3fn)
        scales = np.exp(normal(2, (2, 2, outputs // 128)))
        stack = f"{block}experts.{name}"
        checkpoint.tensors |= {stack: codes, f"{stack}_scale_inv": scales}
        expected[name] = (codes.astype("f4") * np.kron(scales, np.ones((128, 128), "f4"))).mT

    experts = checkpoint.load(tmp_path).experts

    assert experts.scheme == "fp8_block"
    np.testing.assert_array_equal(
        experts.w13.to_dense().reshape(2, 512, 256), expected["gate_up_proj"]
    )
    np.testing.assert_array_equal(experts.w2.to_dense(), expected["down_proj"])


@pytest.mark.parametrize(
    ("name", "description"),
    [("gptq_asym", "int4_w4a16, groups of 32, zero points"), ("ct_mxfp4", "mxfp4")],
)
def test_the_headers_tell_the_format_and_its_size(name, description):
    encoding = Checkpoint(open_files(QUANTIZED / name)).layer(0).encodings["w13"]
    assert encoding.description == description
    assert encoding.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(experts_of(name).w13))
