"""Make the checkpoints in quantized/ with each format's own package.

    pip install torch transformers compressed-tensors nvidia-modelopt gptqmodel auto-round
    pip install --no-deps auto-gptq autoawq
    python -m tests.checkpoints.make_quantized_fixtures [CASE...]

Each case is one MoE block of a tiny model:

    config.json, model.safetensors, and from ModelOpt hf_quant_config.json
    expected.safetensors    x, and the y of transformers' block in float32 when it is given the
                            weights that the format's package reads back from those tensors
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.make_fixtures import EAGER, Case, configure, moe_parts
from tests.checkpoints.quantized_writers import (
    Format,
    auto_round,
    awq,
    compressed,
    deepseek_fp4,
    fp8,
    gpt_oss,
    gptq,
    gptqmodel,
    modelopt,
)

FOLDER = Path(__file__).parent / "quantized"
LAYER = 0
SIZES = {"num_hidden_layers": 1, "num_experts_per_tok": 2}


def model_of(model_type, hidden=64, inner=32, experts=3, **settings):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, **SIZES, **settings}
    if model_type in ("mixtral", "gpt_oss", "llama4_text"):
        return Case(model_type, LAYER, {**sizes, "num_local_experts": experts})
    sizes["moe_intermediate_size"] = inner
    if model_type == "qwen2_moe":
        sizes |= {"num_experts": experts, "shared_expert_intermediate_size": 2 * inner}
        return Case(model_type, LAYER, sizes)
    return Case(model_type, LAYER, {**sizes, "n_routed_experts": experts})


def cases():
    """The model, its experts' format, and others for the matrices whose names have some word."""
    qwen, mixtral = model_of("qwen2_moe"), model_of("mixtral")
    ungrouped = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    ue8m0 = fp8(scale_fmt="ue8m0")
    small, llama = model_of("mixtral", experts=2), model_of("llama4_text", 32, experts=2)
    wide_down = compressed("W8A16", "pack-quantized", r"re:.*\.w2$", group_size=32)
    by_target = compressed("W4A16", "pack-quantized", group_size=32)
    by_target.config["config_groups"]["group_1"] = wide_down.config["config_groups"]["group_0"]
    wide_up = {r"+:.*\.w3": {"bits": 8, "group_size": 64, "sym": False}}
    return {
        "fp8_block": (model_of("deepseek_v3", 144, 136, 2, **ungrouped), fp8()),
        "deepseek_v4": (
            model_of("deepseek_v4", mlp_layer_types=["moe"]),
            Format(ue8m0.config, deepseek_fp4),
            {"shared": ue8m0},
        ),
        "ct_fp8_static": (qwen, compressed("FP8", "float-quantized")),
        "ct_fp8_channel": (mixtral, compressed("FP8_DYNAMIC", "float-quantized")),
        "ct_fp8_block": (model_of("mixtral", 144, 16), compressed("FP8_BLOCK", "float-quantized")),
        "ct_int8": (mixtral, compressed("W8A8", "int-quantized")),
        "ct_w8a16": (mixtral, compressed("W8A16", "pack-quantized", group_size=32)),
        "ct_w4a16": (mixtral, compressed("W4A16", "pack-quantized", group_size=32)),
        "ct_w4a16_asym": (qwen, compressed("W4A16_ASYM", "pack-quantized", group_size=32)),
        "ct_mxfp4": (mixtral, compressed("MXFP4A16", "mxfp4-pack-quantized")),
        "gptq": (qwen, gptq(4, 32, sym=True)),
        "gptq_asym": (mixtral, gptq(4, 32, sym=False)),
        "gptq_int8": (mixtral, gptq(8, -1, sym=False)),
        "awq": (qwen, awq(32)),
        "gpt_oss": (model_of("gpt_oss", 64, 64), Format({"quant_method": "mxfp4"}, gpt_oss)),
        "ct_nvfp4": (small, compressed("NVFP4", "nvfp4-pack-quantized")),
        "ct_w4a8": (small, compressed("W4A8", "pack-quantized", group_size=32)),
        "ct_w4afp8": (small, compressed("W4AFP8", "naive-quantized", group_size=32)),
        "ct_mxfp4_fp8": (small, compressed("MXFP4XFP8", "mxfp4-pack-quantized")),
        "ct_by_target": (small, by_target, {"w2": wide_down}),
        "gptqmodel_asym": (small, gptqmodel(4, 32, sym=False)),
        "gptqmodel_ordered": (model_of("mixtral", 64, 64, 2), gptqmodel(4, 32, True, True)),
        "gptqmodel_dynamic": (
            small,
            gptqmodel(4, 32, sym=True, dynamic=wide_up),
            {"w3": gptqmodel(8, 64, sym=False)},
        ),
        "auto_round": (small, auto_round("auto_round:auto_gptq", sym=True)),
        "auto_round_asym": (small, auto_round("auto_round", sym=False)),
        "modelopt_fp8": (small, modelopt("FP8_DEFAULT_CFG")),
        "modelopt_mxfp4_fp8": (small, modelopt("W4A8_MXFP4_FP8_CFG")),
        "modelopt_nvfp4": (
            model_of("qwen2_moe", 32, experts=2),
            modelopt("NVFP4_DEFAULT_CFG"),
            {"shared_expert.down": modelopt("MXFP8_DEFAULT_CFG")},
        ),
        "modelopt_stacked_fp8": (llama, modelopt("FP8_DEFAULT_CFG")),
        "modelopt_stacked_nvfp4": (llama, modelopt("NVFP4_DEFAULT_CFG")),
    }


def is_expert_matrix(name):
    return "expert" in name and "expert_gate" not in name and not name.endswith("bias")


def block_of(model):
    (block,) = moe_parts(model)[LAYER].values()
    return block


def field_name(matrix, field):
    if matrix.endswith(".weight"):
        return matrix.removesuffix("weight") + field
    return matrix if field == "weight" else f"{matrix}_{field}"


@torch.no_grad()
def make(folder, case, usual, others=None):
    torch.manual_seed(0)
    settings = configure(transformers.CONFIG_MAPPING[case.model_type], case)
    model = transformers.AutoModelForCausalLM.from_config(settings, **EAGER).float().eval()
    for tensor in block_of(model).state_dict().values():
        tensor.copy_(0.15 * torch.randn_like(tensor))

    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        config = json.loads((Path(scratch) / "config.json").read_bytes())
        real, stored = load_file(Path(scratch) / "model.safetensors"), {}
        for name, tensor in list(real.items()):
            if is_expert_matrix(name):
                own = (form for word, form in (others or {}).items() if word in name)
                fields, real[name] = next(own, usual).encode(tensor * (0.5 + torch.rand(())))
                stored |= {field_name(name, field): value for field, value in fields.items()}
            elif any(
                f".{block}." in name for block in ("mlp", "block_sparse_moe", "ffn", "feed_forward")
            ):
                stored[name] = tensor
        save(real, Path(scratch) / "model.safetensors", {"format": "pt"})
        model = transformers.AutoModelForCausalLM.from_pretrained(scratch, **EAGER)

    x = torch.randn(1, 8, config["hidden_size"])
    y = block_of(model)(x)
    folder.mkdir(parents=True)
    files = {usual.file: usual.config, "config.json": config}
    if usual.file == "config.json":
        config["quantization_config"] = usual.config
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, sort_keys=True) + "\n")
    save(stored, folder / "model.safetensors")
    save(
        {"x": x, "y": (y[0] if isinstance(y, tuple) else y).reshape(x.shape)},
        folder / "expected.safetensors",
        {"case": json.dumps({"layer": LAYER, "moe_layers": [LAYER]})},
    )


def save(tensors, path, metadata=None):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)


if __name__ == "__main__":
    for name, case in cases().items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            print(name, flush=True)
            shutil.rmtree(FOLDER / name, ignore_errors=True)
            make(FOLDER / name, *case)
