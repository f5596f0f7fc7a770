"""Each format's own packages, as writers and readers of one matrix."""

import copy
import dataclasses
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export.quant_utils import get_quant_config
from modelopt.torch.export.unified_export_hf import _export_quantized_weight
from modelopt.torch.quantization import qtensor
from transformers.integrations import finegrained_fp8, mxfp4


@dataclasses.dataclass(frozen=True)
class Format:
    """`encode` takes a matrix [N, K] and gives its tensors by field, and what they stand for."""

    config: dict
    encode: Callable
    file: str = "config.json"


def without_init(module):
    """Import a module of a package whose __init__ needs much that packing does not."""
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


def compressed(preset, storage, target="Linear", **changes):
    scheme = ct.preset_name_to_scheme(preset, [target])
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
        whole = None
        if hasattr(linear, "weight_global_scale"):
            whole = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, whole)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            getattr(linear, name).copy_(value.reshape(getattr(linear, name).shape))
        for name in "input_scale", "input_global_scale":
            if hasattr(linear, name):
                getattr(linear, name).uniform_(0.1, 0.2)
        compress_module(linear)
        stored = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        if whole is not None:  # `decompress_module` would round these to bfloat16.
            codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
            scales = stored["weight_scale"].float()
            return stored, ct.dequantize(codes, scales, args=scheme.weights, global_scale=whole)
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


def with_zero_points_of_0(weight):
    """Every fifth row is positive, so that its lowest code stands for zero."""
    weight = weight.clone()
    weight[2::5] = weight[2::5].abs()
    weight[2::5, ::32] = 0
    return weight


def gptqmodel(bits, group_size, sym, desc_act=False, **more):
    linears = importlib.import_module("gptqmodel.nn_modules.qlinear.torch")
    versions = importlib.import_module("gptqmodel.utils.model")
    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act, **more}

    def encode(weight):
        (rows, columns), weight = weight.shape, weight if sym else with_zero_points_of_0(weight)
        order = torch.randperm(columns) if desc_act else torch.arange(columns)
        groups = (order.argsort() // group_size).int()
        packed = linears.TorchLinear(bits, group_size, sym, desc_act, columns, rows)
        packed.pack_original(
            linear_of(weight), *min_max(weight[:, order], bits, group_size, sym), groups
        )
        words = types.SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        versions.convert_gptq_v2_to_v1_format_module(packed, words)
        stored = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
        versions.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
        packed.post_init()
        packed.scales = packed.scales.float()
        return stored, packed.dequantize_weight().T

    return Format({"quant_method": "gptq", "checkpoint_format": "gptq", **config}, encode)


def auto_round(packing_format, sym):
    name = "qlinear_torch_zp" if packing_format == "auto_round:auto_gptq" else "qlinear_torch"
    module = importlib.import_module(f"auto_round_extension.torch.{name}")

    def encode(weight):
        (rows, columns), weight = weight.shape, weight if sym else with_zero_points_of_0(weight)
        scales, zeros = min_max(weight, 4, 32, sym)
        packed = module.QuantLinear(4, 32, columns, rows, False)
        packed.device = "cpu"
        packed.pack(linear_of(weight), scales, 8 if sym else zeros, device="cpu")
        stored = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
        packed.scales = packed.scales.float()
        return stored, packed(torch.eye(columns)).T

    config = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
    return Format({**config, "sym": sym, "packing_format": packing_format}, encode)


def modelopt(recipe):
    """Its settings go in a file of their own. A stack is exported as Llama 4's are."""

    def calibrated(module, x):
        model = torch.nn.Sequential(module)
        return mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), lambda model: model(x))

    def encode(weight):
        if weight.ndim == 2:
            name, module, x = "weight", linear_of(weight), torch.randn(8, weight.shape[1])
        else:
            count, inner, hidden = weight.shape
            sizes = {"num_local_experts": count, "intermediate_size": inner, "hidden_size": hidden}
            experts = transformers.models.llama4.modeling_llama4.Llama4TextExperts
            name, module = "down_proj", experts(transformers.Llama4TextConfig(**sizes))
            module.gate_up_proj.normal_(std=0.1)
            module.down_proj.copy_(weight)
            x = torch.randn(8 * count, hidden)
        _export_quantized_weight(calibrated(module, x)[0], torch.float32, name)
        stored = {
            "weight" if key == name else key.removeprefix("down_proj_"): tensor
            for key, tensor in module.state_dict().items()
            if "quantizer" not in key and "gate_up" not in key
        }
        if weight.ndim == 2:
            return stored, read_modelopt(weight.shape, **stored)
        upright = {key: t.mT.contiguous() if t.ndim == 3 else t for key, t in stored.items()}
        return stored, read_modelopt(weight.mT.shape, **upright).mT

    config = get_quant_config(calibrated(torch.nn.Linear(32, 32), torch.randn(8, 32)))
    return Format(config, encode, "hf_quant_config.json")


def read_modelopt(shape, weight, weight_scale, weight_scale_2=None, input_scale=None):
    is_fp4, has_exponents = weight.dtype == torch.uint8, weight_scale.dtype == torch.uint8
    if weight_scale_2 is not None:
        scales = {"double_scale": weight_scale_2, "block_sizes": {-1: 16}}
        kind = qtensor.NVFP4QTensor
    elif has_exponents:
        scales = {"block_sizes": {-1: 32}}
        kind = qtensor.MXFP4QTensor if is_fp4 else qtensor.MXFP8QTensor
        weight_scale = weight_scale.reshape(-1, 1) if is_fp4 else weight_scale
    else:
        scales, kind = {}, qtensor.FP8QTensor
    return kind(shape, torch.float32, weight).dequantize(scale=weight_scale, **scales)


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
