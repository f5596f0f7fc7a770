"""From config.json's `quantization_config` to how a quantised matrix is stored."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn

from moe_jax.checkpoints.config import Config
from moe_jax.quant.schemes import BLOCK_SIDE, SCHEMES, WHOLE_ROW

Layout = Literal["bytes", "mxfp4", "packed", "gptq", "gptq_v2", "awq"]

_BLOCK = [BLOCK_SIDE, BLOCK_SIDE]
_INTEGER_SCHEMES = {4: "int4_w4a16", 8: "int8_w8a16"}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A scheme, and the layout of its tensors on disk."""

    layout: Layout
    scheme: str
    group_size: int | None = None
    symmetric: bool = True
    static_input: bool = False


@dataclasses.dataclass(frozen=True)
class Codes:
    """The tensor that holds a matrix's codes: the end of its name, and its safetensors dtype."""

    field: str
    dtype: str


def quantization_settings(config: Config) -> Config | None:
    """None if the checkpoint is not quantised. Raises if its method is not one of ours."""
    for key in ("quantization_config", "compression_config"):
        if key in config and config.get(key, dict):
            settings = config.section(key)
            method = settings.with_defaults({"quant_method": "an unnamed method"})
            if (name := method.get("quant_method", str)) not in _METHODS:
                raise ValueError(
                    f"{config.path} describes a checkpoint quantised with {name}, which is not "
                    f"supported. Supported: {', '.join(_METHODS)}."
                )
            return settings
    return None


def encoding_of(settings: Config, codes: Codes) -> Encoding:
    encoding = _METHODS[settings.get("quant_method", str)](settings, codes)
    if encoding.group_size not in (None, *SCHEMES[encoding.scheme].group_sizes):
        _refuse(settings, f"group_size={encoding.group_size}")
    return encoding


def _fp8(settings: Config, codes: Codes) -> Encoding:
    if codes.dtype == "I8":  # DeepSeek-V4's routed experts.
        return Encoding("mxfp4", "mxfp4")
    if "weight_block_size" not in settings:
        static = _choice(settings, "activation_scheme", "dynamic", "static") == "static"
        return Encoding("bytes", "fp8_tensor", static_input=static)
    _choice(settings, "weight_block_size", _BLOCK)
    _choice(settings, "activation_scheme", "dynamic")
    return Encoding("bytes", "fp8_block")


def _gptq(settings: Config, codes: Codes) -> Encoding:
    _choice(settings, "is_marlin_format", False)
    versions = {
        _choice(settings, key, "gptq", "gptq_v2")
        for key in ("checkpoint_format", "format")
        if key in settings
    }
    if len(versions) > 1:
        _refuse(settings, "a checkpoint_format and a format that differ")
    return Encoding(
        versions.pop() if versions else "gptq",
        _INTEGER_SCHEMES[_choice(settings, "bits", 4, 8)],
        settings.get("group_size", int),
        symmetric=_choice(settings, "sym", True, False),
    )


def _awq(settings: Config, codes: Codes) -> Encoding:
    for key in ("version", "format"):
        _choice(settings, key, "gemm", "GEMM")
    _choice(settings, "bits", 4)
    _choice(settings, "zero_point", True)
    return Encoding("awq", "int4_w4a16", settings.get("group_size", int), symmetric=False)


def _compressed_tensors(settings: Config, codes: Codes) -> Encoding:
    """A group's targets are patterns, which are not run: a group is known by its kind of codes."""
    _choice(settings, "transform_config", {})
    if "sparsity_config" in settings:
        _choice(settings.section("sparsity_config"), "format", "dense")
    groups = settings.section("config_groups")
    candidates = [groups.section(name) for name in groups.values]
    if len(candidates) > 1:
        candidates = [group for group in candidates if _could_hold(group, codes)]
    encodings = {_compressed_group(settings, group, codes) for group in candidates}
    if len(encodings) != 1:
        _refuse(settings, f"{len(encodings)} kinds of config_groups for {codes.dtype} codes")
    return encodings.pop()


def _could_hold(group: Config, codes: Codes) -> bool:
    if "weights" not in group:
        return False
    weights = group.section("weights")
    is_float, is_narrow = weights.get("type", str) == "float", weights.get("num_bits", int) < 8
    if codes.field == "weight_packed":
        is_packed = is_narrow or "input_activations" not in group
        return is_packed and is_float == (codes.dtype == "U8")
    return not is_narrow and is_float == codes.dtype.startswith("F8")


def _compressed_group(settings: Config, group: Config, codes: Codes) -> Encoding:
    formats = ("float", "int", "naive", "pack", "mxfp4-pack")
    owner = group if "format" in group else settings
    _choice(owner, "format", *(f"{name}-quantized" for name in formats))
    if "output_activations" in group:
        _refuse(settings, "output_activations")
    weights = group.section("weights")
    inputs = group.section("input_activations") if "input_activations" in group else None
    symmetric = _choice(weights, "symmetric", True, False)
    described = _describe(weights), _describe(inputs) if inputs else "float"
    if described in _COMPRESSED:
        return _COMPRESSED[described]

    bits, strategy = weights.get("num_bits", int), weights.get("strategy", str)
    is_packed = codes.field == "weight_packed"
    is_integer = weights.get("type", str) == "int" and bits in _INTEGER_SCHEMES
    is_stored_whole = is_packed or (bits == 8 and symmetric)
    if inputs or not (is_integer and is_stored_whole and strategy in ("group", "channel")):
        _refuse(settings, "{} weights and {} activations".format(*described))
    group_size = weights.get("group_size", int) if strategy == "group" else WHOLE_ROW
    return Encoding(
        "packed" if is_packed else "bytes", _INTEGER_SCHEMES[bits], group_size, symmetric
    )


def _describe(side: Config) -> str:
    """The weights' or the activations' settings in words, such as "dynamic int8 per token"."""
    strategy = side.get("strategy", str)
    size = side.values.get("block_structure" if strategy == "block" else "group_size")
    words = [
        "dynamic" if side.values.get("dynamic") else "static",
        *(() if side.values.get("symmetric", True) else ("asymmetric",)),
        f"{side.get('type', str)}{side.get('num_bits', int)} per {strategy}",
        *((f"of {size}",) if "group" in strategy or strategy == "block" else ()),
    ]
    return " ".join(words)


def _choice(settings: Config, key: str, *allowed: Any) -> Any:
    """The value of `key`, which must be one of `allowed`. The first is its default."""
    value = settings.values.get(key, allowed[0])
    if value not in allowed:
        _refuse(settings, f"{key}={value!r}")
    return value


def _refuse(settings: Config, what: str) -> NoReturn:
    raise ValueError(f"{settings.path} describes quantisation with {what}, which is not supported.")


# By the weights and the activations of a compressed-tensors group.
_COMPRESSED: Mapping[tuple[str, str], Encoding] = {
    ("static float8 per tensor", "static float8 per tensor"): Encoding(
        "bytes", "fp8_tensor", static_input=True
    ),
    ("static float8 per tensor", "dynamic float8 per tensor"): Encoding("bytes", "fp8_tensor"),
    ("static float8 per channel", "dynamic float8 per token"): Encoding("bytes", "fp8_channel"),
    ("static int8 per channel", "dynamic int8 per token"): Encoding("bytes", "int8_channel"),
    ("static float8 per block of [128, 128]", "dynamic float8 per group of 128"): Encoding(
        "bytes", "fp8_block"
    ),
    ("static int8 per block of [128, 128]", "dynamic int8 per group of 128"): Encoding(
        "bytes", "int8_block"
    ),
    ("static float4 per group of 32", "float"): Encoding("mxfp4", "mxfp4"),
}

_METHODS: Mapping[str, Callable[[Config, Codes], Encoding]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda settings, codes: Encoding("mxfp4", "mxfp4"),
}
