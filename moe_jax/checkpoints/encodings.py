"""How each matrix is quantised: by what its tensors show, and for the rest by the config.

The shapes tell a matrix's bits and groups. So the patterns with which GPTQ's `dynamic` and
auto-round's `extra_config` give single modules their own rules never need to be matched.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

from moe_jax.checkpoints.claims import (
    BLOCK,
    FP8_SCHEMES,
    FP8_SPANS,
    choice,
    fp4,
    integers,
    refuse,
    span_of,
)
from moe_jax.checkpoints.compressed import compressed_tensors
from moe_jax.checkpoints.config import QUANTIZATION_KEYS, Config, read_optional_config
from moe_jax.checkpoints.files import CONFIG, Files
from moe_jax.checkpoints.matrix import (
    INPUT_SCALE_FIELDS,
    Encoding,
    Layout,
    Span,
    StoredMatrix,
    ZeroPoints,
)

Matrices = Sequence[StoredMatrix]

_AUTO_ROUND_LAYOUTS: Mapping[str, Layout] = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_MODELOPT_ALGORITHMS = (
    *("MIXED_PRECISION", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
)


class Quantization:
    """What a checkpoint says of its quantisation. Raises if its method is not one of ours."""

    def __init__(self, config: Config, files: Files) -> None:
        self._files, self._in_config = files, None
        for key in QUANTIZATION_KEYS:
            if key in config and config.get(key, dict):
                self._in_config = _with_method(config.section(key))

    @property
    def is_in_config(self) -> bool:
        return self._in_config is not None

    @property
    def method(self) -> str | None:
        return None if self._settings is None else self._settings.get("quant_method", str)

    def encodings(self, matrices: Matrices) -> list[Encoding]:
        """Of matrices that are not in floats, from their headers."""
        if (settings := self._settings) is None:
            raise ValueError(
                f"{matrices[0].codes} is stored as {matrices[0].dtype}, but {CONFIG} has no "
                "quantization_config, and there is no hf_quant_config.json."
            )
        return _METHODS[settings.get("quant_method", str)](settings, matrices)

    @functools.cached_property
    def _settings(self) -> Config | None:
        """The other files are asked for this late so that a float model never waits for the Hub."""
        if self._in_config is not None:
            return self._in_config
        if (file := read_optional_config(self._files, "hf_quant_config.json")) is not None:
            return _with_method(file.section("quantization") if "quantization" in file else file)
        if (file := read_optional_config(self._files, "quantize_config.json")) is not None:
            return _with_method(file.with_defaults({"quant_method": "gptq"}))
        return None


def _with_method(settings: Config) -> Config:
    unnamed = "modelopt" if "quant_algo" in settings else "an unnamed method"
    default = {"quant_method": unnamed}
    settings = settings.with_nulls_as(default).with_defaults(default)
    if (name := settings.get("quant_method", str)) not in _METHODS:
        raise ValueError(
            f"{settings.path} describes a checkpoint quantised with {name[:100]}, which is not "
            f"supported. Supported: {', '.join(_METHODS)}."
        )
    return settings


def _fp8(settings: Config, matrices: Matrices) -> list[Encoding]:
    """DeepSeek-V4 calls itself fp8, and so does NVIDIA's copy, but their routed experts are fp4."""
    claimed = [span_of(settings, "weight_block_size")] if "weight_block_size" in settings else []
    static = choice(settings, "activation_scheme", "dynamic", "static") == "static"
    return [
        fp4(matrix) if matrix.dtype in ("I8", "U8") else _scaled(settings, matrix, claimed, static)
        for matrix in matrices
    ]


def _scaled(settings: Config, matrix: StoredMatrix, claimed: list[Span], static: bool) -> Encoding:
    """An fp8 matrix, whose input is rounded as its own span suggests."""
    span = matrix.span_of_scales(claimed, FP8_SPANS) or (*claimed, "tensor")[0]
    if static and span != "tensor":
        refuse(settings, "activation_scheme='static' and more than one scale for a matrix")
    return Encoding(
        "bytes",
        FP8_SCHEMES.get(span, "fp8_block"),
        matrix.block(span),
        static_input=static or (span == "tensor" and bool(matrix.find(*INPUT_SCALE_FIELDS))),
        dequantized=span not in FP8_SCHEMES,
    )


def _modelopt(settings: Config, matrices: Matrices) -> list[Encoding]:
    layers = settings.section("quantized_layers") if "quantized_layers" in settings else None

    def encoding(matrix: StoredMatrix) -> Encoding:
        rule, module = settings, matrix.module
        while layers is not None and module and module not in layers:
            module = module.rpartition(".")[0]  # All of a layer's experts may share an entry.
        if layers is not None and module:
            rule = layers.section(module)
        algorithm = choice(rule, "quant_algo", *_MODELOPT_ALGORITHMS)
        if matrix.dtype == "U8":
            return fp4(matrix, fp8_inputs=algorithm == "W4A8_MXFP4_FP8")
        claimed: list[Span] = [BLOCK] if algorithm == "FP8_PB_WO" else []
        return _scaled(settings, matrix, claimed, static=False)

    return list(map(encoding, matrices))


def _gptq(settings: Config, matrices: Matrices) -> list[Encoding]:
    choice(settings, "is_marlin_format", False)
    choice(settings, "rotation", None)
    versions = {
        choice(settings, key, "gptq", "gptq_v2")
        for key in ("checkpoint_format", "format")
        if key in settings
    }
    if len(versions) > 1:
        refuse(settings, "a checkpoint_format and a format that differ")
    return _words(settings, matrices, versions.pop() if versions else "gptq", "dynamic")


def _awq(settings: Config, matrices: Matrices) -> list[Encoding]:
    for key in ("version", "format"):
        choice(settings, key, "gemm", "GEMM")
    choice(settings, "bits", 4)
    choice(settings, "zero_point", True)
    return _words(settings, matrices, "awq", "dynamic")


def _auto_round(settings: Config, matrices: Matrices) -> list[Encoding]:
    choice(settings, "data_type", "int")
    choice(settings, "act_bits", 16, 32)
    choice(settings, "rotation_config", None, {})
    key = "packing_format" if "packing_format" in settings else "backend"  # Its older name.
    packing = choice(settings, key, *_AUTO_ROUND_LAYOUTS)
    return _words(settings, matrices, _AUTO_ROUND_LAYOUTS[packing], "extra_config")


def _words(settings: Config, matrices: Matrices, layout: Layout, key: str) -> list[Encoding]:
    """GPTQ's and AWQ's int32 words. `key` holds the rules for single modules."""
    overrides = settings.section(key) if key in settings else Config(settings.path, {})
    rules = [settings.with_defaults({"sym": True})]
    rules += [overrides.section(name) for name, rule in overrides.values.items() if rule]
    spans = {span_of(rule, "group_size"): None for rule in rules if "group_size" in rule}
    symmetric = {rule.get("sym", bool) for rule in rules if "sym" in (*rule.values, *rule.nulls)}
    if layout == "awq":
        symmetric = {False}
    zero_points: ZeroPoints = (
        "yes" if True not in symmetric else "maybe" if False in symmetric else "no"
    )
    return [integers(settings, matrix, layout, list(spans), zero_points) for matrix in matrices]


_METHODS: Mapping[str, Callable[[Config, Matrices], list[Encoding]]] = {
    "fp8": _fp8,
    "compressed-tensors": compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "awq": _awq,
    "mxfp4": lambda settings, matrices: list(map(fp4, matrices)),
}
