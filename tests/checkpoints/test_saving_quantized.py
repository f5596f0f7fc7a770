"""`save_pretrained` of quantised layers, held to the files of each format's own package."""

import json
import re
import warnings

import jax
import numpy as np
import pytest

from moe_jax import MoE, save_pretrained
from moe_jax.nn.copying import with_entries
from moe_jax.quant.array import QuantizedArray
from tests.checkpoints.folders import QUANTIZED, Checkpoint, contents, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:Transformers may")

MATRICES = ("w13", "w2", "shared_w13", "shared_w2")
WRITTEN = [
    *("fp8_block", "gpt_oss", "ct_fp8_static", "ct_fp8_channel", "ct_w4a16", "ct_w4a16_asym"),
    *("ct_mxfp4", "ct_mxfp4_fp8"),
]
ATTENTION = {
    "model.layers.0.self_attn.q_proj.weight_packed": np.zeros((2, 2), np.int32),
    "model.layers.0.self_attn.o_proj.weight": np.zeros((2, 2), np.float32),
}


def named(name, **tensors):
    checkpoint = Checkpoint.named(name, root=QUANTIZED)
    checkpoint.tensors |= tensors
    return checkpoint


def matrices_of(layer):
    return {name: it.get_value() for name in MATRICES if (it := getattr(layer, name)) is not None}


def in_floats(layer):
    """Of no matter what values, which spares the compiles of `dequantized`."""
    return with_entries(layer, {n: np.ones(it.shape, "f4") for n, it in matrices_of(layer).items()})


def reversed_experts(layer):
    routed = {name: matrices_of(layer)[name] for name in MATRICES[:2]}
    return with_entries(layer, jax.tree.map(lambda leaf: np.asarray(leaf)[::-1], routed))


def settings_in(folder):
    return json.loads((folder / "config.json").read_bytes()).get("quantization_config")


def assert_same_tensors(written, expected):
    assert written.keys() == expected.keys()
    for name, array in expected.items():
        if "input_scale" not in name:  # The layer has kept only the largest.
            np.testing.assert_array_equal(written[name], array, err_msg=name, strict=True)


@pytest.mark.parametrize("name", WRITTEN)
def test_into_a_base_in_floats_go_the_tensors_of_the_formats_package(name, tmp_path):
    checkpoint = named(name)
    layer = checkpoint.load(tmp_path / "base")
    save_pretrained({0: in_floats(layer)}, tmp_path / "floats", base=tmp_path / "base")
    assert settings_in(tmp_path / "floats") is None
    assert all(array.dtype == np.float32 for array in tensors_in(tmp_path / "floats").values())

    save_pretrained({0: layer}, tmp_path / "new", base=tmp_path / "floats")

    assert_same_tensors(tensors_in(tmp_path / "new"), checkpoint.tensors)
    again = MoE.from_pretrained(tmp_path / "new", layer=0)
    jax.tree.map(np.testing.assert_array_equal, matrices_of(again), matrices_of(layer))
    ours, theirs = settings_in(tmp_path / "new"), checkpoint.config["quantization_config"]
    assert ours["quant_method"] == theirs["quant_method"]
    if "config_groups" in theirs:
        (group,), their_group = ours["config_groups"].values(), theirs["config_groups"]["group_0"]
        assert group["weights"].items() <= their_group["weights"].items()
        scales = {name for name in checkpoint.tensors if name.endswith(".weight_scale")}
        modules = {name.rpartition(".")[0] for name in checkpoint.tensors}
        targets = "|".join(target.removeprefix("re:") for target in group["targets"])
        assert {f"{it}.weight_scale" for it in modules if re.match(targets, it)} == scales


@pytest.mark.parametrize("name", [*WRITTEN, "deepseek_v4", "modelopt_fp8"])
def test_the_bases_own_format_is_kept(name, tmp_path):
    checkpoint = named(name, **ATTENTION)
    checkpoint.config.setdefault("quantization_config", {"quant_algo": "FP8"})  # ModelOpt's.
    layer = reversed_experts(checkpoint.load(tmp_path / "base"))
    save_pretrained({0: layer}, tmp_path / "new", base=tmp_path / "base")

    expected = {}
    for key, array in checkpoint.tensors.items():
        mirrored = re.sub(
            r"(?<=experts\.)\d+", lambda e: str(layer.num_experts - 1 - int(e[0])), key
        )
        expected[mirrored] = array[::-1] if key.endswith(("_blocks", "_scales")) else array
    assert_same_tensors(tensors_in(tmp_path / "new"), expected)
    new, old = (contents(tmp_path / folder) for folder in ("new", "base"))
    assert new["config.json"] == old["config.json"]


@pytest.mark.parametrize("name", ["awq", "ct_nvfp4", "gptqmodel_ordered", "ct_fp8_static"])
def test_unchanged_experts_keep_their_tensors_in_any_format(name, tmp_path):
    layer = named(name).load(tmp_path / "base")
    save_pretrained({0: layer}, tmp_path / "new", base=tmp_path / "base")
    assert contents(tmp_path / "new") == contents(tmp_path / "base")


@pytest.mark.parametrize(
    ("name", "scheme", "method", "warning"),
    [
        ("granitemoeshared", "fp8_block", "fp8", "joins the shared expert's gate and up"),
        ("llama4", "int4_w4a16", "compressed-tensors", "no experts in floats beside"),
        ("gpt_oss", "mxfp4", "mxfp4", "groups that divide"),
        ("dbrx", "mxfp4", "compressed-tensors", "no mxfp4 experts in this family"),
        ("nemotron_h", "fp8_tensor", "compressed-tensors", None),
    ],
)
def test_every_layout_comes_back_with_its_codes(name, scheme, method, warning, tmp_path):
    checkpoint = Checkpoint.named(name)
    checkpoint.tensors["mask"] = np.ones(3, np.uint8)  # Bytes need not be codes.
    layer = checkpoint.load(tmp_path / "base").quantized(scheme)
    with warnings.catch_warnings(record=True, action="always") as caught:
        save_pretrained({checkpoint.layer: layer}, tmp_path / "new", base=tmp_path / "base")

    again = MoE.from_pretrained(tmp_path / "new", layer=checkpoint.layer)
    jax.tree.map(np.testing.assert_array_equal, matrices_of(again), matrices_of(layer))
    assert settings_in(tmp_path / "new")["quant_method"] == method
    assert [warning in str(it.message) for it in caught] == [True] * bool(warning)


def two_layers(name):
    checkpoint = named(name, **ATTENTION)
    checkpoint.config["num_hidden_layers"] = 2
    checkpoint.tensors |= {
        k.replace("layers.0", "layers.1"): v for k, v in checkpoint.tensors.items()
    }
    return checkpoint


def test_the_config_spares_what_has_become_floats_or_always_was(tmp_path):
    layer = two_layers("fp8_block").load(tmp_path / "base")
    save_pretrained({1: in_floats(layer)}, tmp_path / "new", base=tmp_path / "base")

    shared = [f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")]
    assert set(settings_in(tmp_path / "new")["modules_to_not_convert"]) == {
        "lm_head",
        *(f"model.layers.{n}.{it}" for n in (0, 1) for it in ("mlp.gate", "self_attn.o_proj")),
        *(f"model.layers.1.{it}" for it in ("mlp.experts", *shared)),
    }
    for number, is_quantized in enumerate([True, False]):
        experts = MoE.from_pretrained(tmp_path / "new", layer=number).experts
        assert isinstance(experts.w2, QuantizedArray) == is_quantized


def test_a_new_fp8_config_spares_modules_that_are_not_on_disk_too(tmp_path):
    checkpoint = two_layers("fp8_block")
    checkpoint.tensors = {k: v for k, v in checkpoint.tensors.items() if "self_attn" not in k}
    layer = checkpoint.load(tmp_path / "base")
    floats = dict.fromkeys((0, 1), in_floats(layer))
    save_pretrained(floats, tmp_path / "floats", base=tmp_path / "base")
    save_pretrained({1: layer}, tmp_path / "new", base=tmp_path / "floats")

    *names, pattern = settings_in(tmp_path / "new")["modules_to_not_convert"]
    assert "model.layers.0.mlp.experts" in names and "model.layers.1.mlp.experts" not in names
    for module in "1.mlp.experts", "1.mlp.shared_experts.up_proj":
        assert not re.match(pattern, f"model.layers.{module}")
    for module in "0.mlp.experts", "11.mlp.experts", "1.self_attn.qkv", "1.mlp.gate":
        assert re.match(pattern, f"model.layers.{module}")


def test_compressed_tensors_ignores_what_has_become_floats(tmp_path):
    layer = two_layers("ct_w4a16").load(tmp_path / "base")
    with pytest.warns(UserWarning, match="no experts in floats where the config has packed"):
        save_pretrained({1: in_floats(layer)}, tmp_path / "new", base=tmp_path / "base")
    ignored = "|".join(it.removeprefix("re:") for it in settings_in(tmp_path / "new")["ignore"])
    for number in 0, 1:
        module = f"model.layers.{number}.block_sparse_moe.experts.2.w3"
        assert bool(re.match(ignored, module)) == (number == 1)


def test_layers_in_two_schemes_get_a_group_each(tmp_path):
    checkpoint = two_layers("ct_w4a16")
    checkpoint.tensors = {k: v for k, v in checkpoint.tensors.items() if "self_attn" not in k}
    layers = [checkpoint.load(tmp_path / "base"), named("ct_mxfp4").load(tmp_path / "other")]
    layers[0] = reversed_experts(layers[0])
    with pytest.warns(UserWarning, match="in one scheme"):
        save_pretrained(dict(enumerate(layers)), tmp_path / "new", base=tmp_path / "base")
    assert settings_in(tmp_path / "new")["format"] == "mixed-precision"
    for number, layer in enumerate(layers):
        again = MoE.from_pretrained(tmp_path / "new", layer=number)
        jax.tree.map(np.testing.assert_array_equal, matrices_of(again), matrices_of(layer))


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("ct_nvfp4", reversed_experts, r"nvfp4, which cannot be written.*dequantized\(\)"),
        ("gptqmodel_ordered", reversed_experts, "in activation order"),
        ("awq", reversed_experts, "its awq tensors cannot take these codes"),
        ("awq", in_floats, "stay quantised with awq"),
    ],
)
def test_what_no_config_could_say_is_refused(name, change, complaint, tmp_path):
    layer = change(named(name, **ATTENTION).load(tmp_path / "base"))
    with pytest.raises(ValueError, match=complaint):
        save_pretrained({0: layer}, tmp_path / "new", base=tmp_path / "base")
    assert not (tmp_path / "new").exists()
