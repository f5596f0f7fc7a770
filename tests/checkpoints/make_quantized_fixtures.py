"""Make the checkpoints in quantized/ with each format's own package.

    pip install torch transformers
    pip install --no-deps compressed-tensors loguru auto-gptq autoawq
    python -m tests.checkpoints.make_quantized_fixtures

Each case is one MoE block of a tiny model:

    config.json, model.safetensors
    expected.safetensors    x, and the y of transformers' block in float32 when it is given the
                            weights that the format's package reads back from those tensors
"""

import dataclasses
import importlib
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4

from tests.checkpoints.make_fixtures import EAGER, Case, build, moe_blocks

FOLDER = Path(__file__).parent / "quantized"
LAYER = 0
SIZES = {"num_hidden_layers": 1, "num_experts_per_tok": 2}


@dataclasses.dataclass(frozen=True)
class Format:
    """`encode` takes a matrix [N, K] and gives its tensors by field, and what they stand for."""

    config: dict
    encode: Callable


def without_init(module):
    """Import a module of a package whose __init__ needs an older transformers."""
    top, *middle, _ = module.split(".")
    if top not in sys.modules:
        root = Path(importlib.util.find_spec(top).origin).parent
        for depth in range(len(middle) + 1):
            package = types.ModuleType(".".join([top, *middle[:depth]]))
            package.__path__ = [str(root.joinpath(*middle[:depth]))]
            sys.modules[package.__name__] = package
    return importlib.import_module(module)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.copy_(weight)
    return linear


def min_max(weight, bits, group_size, symmetric):
    """Scales and zero points [N, G], for the packages that only pack. Scales fit float16."""
    groups = weight.unflatten(1, (-1, group_size if group_size > 0 else weight.shape[1]))
    low, high = groups.amin(-1), groups.amax(-1)
    if symmetric:
        scales = (torch.maximum(-low, high) / (2 ** (bits - 1) - 1)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 2.1)).half().float()
    return scales, (-low / scales).ceil()


def fp8(**settings):
    config = transformers.FineGrainedFP8Config(**settings)
    owner = types.SimpleNamespace(quantization_config=config)

    def encode(weight):
        # Transformers takes whole blocks only; DeepSeek's files cut the last ones short.
        rows, columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        codes, scales = finegrained_fp8.Fp8Quantize(owner).convert({"a.weight": padded}).values()
        real = finegrained_fp8.Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes[:rows, :columns], "weight_scale_inv": scales}, real[:rows, :columns]

    return Format(config.to_dict(), encode)


def compressed(preset, storage, **changes):
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    scheme.format = storage
    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme}, format=storage, quantization_status="compressed"
    )

    def encode(weight):
        linear = linear_of(weight)
        ct.initialize_module_for_quantization(linear, scheme)
        down, across = (*linear.weight_scale.shape, 1)[:2]
        height, width = scheme.weights.block_structure or (
            len(weight) // down,
            weight.shape[1] // across,
        )
        edges = (0, across * width - weight.shape[1], 0, down * height - len(weight))
        blocks = torch.nn.functional.pad(weight, edges).reshape(down, height, across, width)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            getattr(linear, name).copy_(value.reshape(getattr(linear, name).shape))
        if hasattr(linear, "input_scale"):
            linear.input_scale.uniform_(0.1, 0.2)
        compress_module(linear)
        stored = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        decompress_module(linear)
        return stored, linear.weight.float()

    return Format(config.model_dump(mode="json"), encode)


def gptq(bits, group_size, sym):
    module = without_init("auto_gptq.nn_modules.qlinear.qlinear_cuda_old")

    def encode(weight):
        rows, columns = weight.shape
        packed = module.QuantLinear(bits, group_size, columns, rows, True, use_cuda_fp16=False)
        packed.pack(linear_of(weight), *min_max(weight, bits, group_size, sym), None)
        packed.autogptq_cuda_available = False
        real = packed(torch.eye(columns)).T
        return {**packed.state_dict(), "scales": packed.scales.half()}, real

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    return Format({**config, "desc_act": False}, encode)


def awq(group_size):
    module = without_init("awq.modules.linear.gemm")

    def encode(weight):
        scales, zeros = (part.T.contiguous() for part in min_max(weight, 4, group_size, False))
        packed = module.WQLinear_GEMM.from_linear(
            linear_of(weight), 4, group_size, scales=scales, zeros=zeros
        )
        arguments = packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size
        return packed.state_dict(), module.dequantize_gemm(*arguments).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size}
    return Format({**config, "version": "gemm", "zero_point": True}, encode)


def random_mxfp4(*shape):
    """The packages quantise to MXFP4 on a GPU only, but any bytes are valid: [..., N, K/32, 16]."""
    *leading, columns = shape
    blocks = torch.randint(256, (*leading, columns // 32, 16), dtype=torch.uint8)
    return blocks, torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)


def gpt_oss(stack):
    blocks, scales = random_mxfp4(*stack.mT.shape)
    real = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"blocks": blocks, "scales": scales}, real


def deepseek_fp4(weight):
    blocks, scales = random_mxfp4(*weight.shape)
    codes, scales = blocks.flatten(1).view(torch.int8), scales.view(torch.float8_e8m0fnu)
    real = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "scale": scales}, real


def model_of(model_type, hidden=64, inner=32, experts=3, **settings):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, **SIZES, **settings}
    if model_type in ("mixtral", "gpt_oss"):
        return Case(model_type, LAYER, {**sizes, "num_local_experts": experts})
    sizes["moe_intermediate_size"] = inner
    if model_type == "qwen2_moe":
        sizes |= {"num_experts": experts, "shared_expert_intermediate_size": 2 * inner}
        return Case(model_type, LAYER, sizes)
    return Case(model_type, LAYER, {**sizes, "n_routed_experts": experts})


def cases():
    """The model, the format of its routed experts, and that of its shared one if another."""
    qwen, mixtral = model_of("qwen2_moe"), model_of("mixtral")
    ungrouped = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    ue8m0 = fp8(scale_fmt="ue8m0")
    return {
        "fp8_block": (model_of("deepseek_v3", 144, 136, 2, **ungrouped), fp8()),
        "deepseek_v4": (
            model_of("deepseek_v4", mlp_layer_types=["moe"]),
            Format(ue8m0.config, deepseek_fp4),
            ue8m0,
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
    }


def is_expert_matrix(name):
    return "expert" in name and "expert_gate" not in name and not name.endswith("bias")


@torch.no_grad()
def make(folder, case, routed, shared=None):
    torch.manual_seed(0)
    model = build(case).float().eval()
    for tensor in moe_blocks(model)[LAYER].state_dict().values():
        tensor.copy_(0.15 * torch.randn_like(tensor))

    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        config = json.loads((Path(scratch) / "config.json").read_bytes())
        real, stored = load_file(Path(scratch) / "model.safetensors"), {}
        for name, tensor in list(real.items()):
            if is_expert_matrix(name):
                encode = (shared if shared and "shared" in name else routed).encode
                fields, real[name] = encode(tensor * (0.5 + torch.rand(())))
                stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
                stored |= {stem + field: value for field, value in fields.items()}
            elif any(f".{block}." in name for block in ("mlp", "block_sparse_moe", "ffn")):
                stored[name] = tensor
        save(real, Path(scratch) / "model.safetensors", {"format": "pt"})
        model = transformers.AutoModelForCausalLM.from_pretrained(scratch, **EAGER)

    x = torch.randn(1, 8, config["hidden_size"])
    y = moe_blocks(model)[LAYER](x)
    folder.mkdir(parents=True)
    config["quantization_config"] = routed.config
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True) + "\n")
    save(stored, folder / "model.safetensors")
    save(
        {"x": x, "y": (y[0] if isinstance(y, tuple) else y).reshape(x.shape)},
        folder / "expected.safetensors",
        {"case": json.dumps({"layer": LAYER, "moe_layers": [LAYER]})},
    )


def save(tensors, path, metadata=None):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, case in cases().items():
        print(name, flush=True)
        make(FOLDER / name, *case)
