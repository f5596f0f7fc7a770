"""compressed-tensors' `config_groups`, and which of them a matrix belongs to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moe_jax.checkpoints import claims
from moe_jax.checkpoints.claims import FP8_SCHEMES, FP8_SPANS, choice, refuse
from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.matrix import Encoding, Layout, Span, StoredMatrix, ZeroPoints
from moe_jax.checkpoints.patterns import first_matches
from moe_jax.quant.schemes import BLOCK

_FORMATS = ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack", "mxfp8")
_MAX_RULES = 64  # That differ. Published files have one or two.

# By whether the weights are floats, what shares their scales, and how the input is rounded.
_W8A8: Mapping[tuple[bool, Span, str | None], str] = {
    (True, "tensor", "static float8 per tensor"): "fp8_tensor",
    (True, "tensor", "dynamic float8 per tensor"): "fp8_tensor",
    (True, "channel", "dynamic float8 per token"): "fp8_channel",
    (True, BLOCK, "dynamic float8 per group of 128"): "fp8_block",
    (False, "channel", "dynamic int8 per token"): "int8_channel",
    (False, BLOCK, "dynamic int8 per group of 128"): "int8_block",
}


class _Rule(NamedTuple):
    """A group without its targets."""

    is_float: bool
    bits: int
    span: Span
    symmetric: bool
    inputs: str | None  # In words, such as "dynamic int8 per token".
    unsupported: str | None

    def __str__(self) -> str:
        weights = f"{'float' if self.is_float else 'int'}{self.bits} weights"
        return f"{weights} ({claims.describe(self.span)}) and {self.inputs or 'float'} activations"


def compressed_tensors(settings: Config, matrices: Sequence[StoredMatrix]) -> list[Encoding]:
    """Targets are consulted only where the tensors fit several rules, as with W4A8 and W4A16."""
    choice(settings, "transform_config", {})
    if "sparsity_config" in settings and settings.get("sparsity_config", dict):
        choice(settings.section("sparsity_config"), "format", "dense")
    section = settings.section("config_groups")
    groups = [group for group in map(section.section, section.values) if "weights" in group]
    rules = [_rule(settings, group) for group in groups]
    distinct = tuple(dict.fromkeys(rules))
    if not 0 < len(distinct) <= _MAX_RULES:
        refuse(settings, f"{len(distinct)} kinds of config_groups, and not 1 to {_MAX_RULES}")

    fitting = {m.module: tuple(r for r in distinct if _fits(r, m)) or distinct for m in matrices}
    for candidates in {found for found in fitting.values() if len(found) > 1}:
        targets = {
            target: rule
            for group, rule in zip(groups, rules, strict=True)
            if rule in candidates
            for target in group.get_list("targets", str)
        }
        modules = [module for module, found in fitting.items() if found == candidates]
        for module, target in zip(modules, _best_targets(settings, modules, targets), strict=True):
            fitting[module] = (targets[target],)
    return [_encoding(settings, fitting[matrix.module][0], matrix) for matrix in matrices]


def _rule(settings: Config, group: Config) -> _Rule:
    weights, storage = group.section("weights"), (group if "format" in group else settings).values
    form = storage.get("format")
    is_known = form in (None, "mixed-precision", *(f"{name}-quantized" for name in _FORMATS))
    unsupported = "output_activations" if "output_activations" in group else None
    return _Rule(
        choice(weights, "type", "int", "float", "codebook") != "int",
        weights.count("num_bits"),
        _span(weights),
        choice(weights, "symmetric", True, False),
        _in_words(group.section("input_activations")) if "input_activations" in group else None,
        unsupported if is_known else f"format={str(form)[:100]!r}",
    )


def _span(weights: Config) -> Span:
    strategy = choice(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    if strategy in ("tensor", "channel"):
        return strategy
    return claims.span_of(weights, "block_structure" if strategy == "block" else "group_size")


def _in_words(inputs: Config) -> str:
    strategy = inputs.get("strategy", str)[:100]
    words = [
        "dynamic" if inputs.values.get("dynamic") else "static",
        *(() if choice(inputs, "symmetric", True, False) else ("asymmetric",)),
        f"{choice(inputs, 'type', 'int', 'float')}{inputs.count('num_bits')} per {strategy}",
        *((f"of {inputs.count('group_size')}",) if "group" in strategy else ()),
    ]
    return " ".join(words)


def _fits(rule: _Rule, matrix: StoredMatrix) -> bool:
    if matrix.dtype == "I32":
        holds = not rule.is_float and rule.bits == claims.packed_bits(matrix, "packed")
    else:
        kinds = {"U8": [(True, 4)], "F8_E4M3": [(True, 8)], "I8": [(False, 4), (False, 8)]}
        holds = (rule.is_float, rule.bits) in kinds.get(matrix.dtype, [])
    return holds and matrix.span_of_scales([rule.span]) is not None


def _encoding(settings: Config, rule: _Rule, matrix: StoredMatrix) -> Encoding:
    """4-bit weights whose activations no scheme rounds as the rule says are taken weight-only."""
    if rule.unsupported:
        refuse(settings, rule.unsupported)
    if rule.is_float and rule.bits == 4:
        return claims.fp4(matrix, fp8_inputs="float8" in (rule.inputs or ""))
    if rule.is_float or (rule.inputs and rule.bits == 8):
        return _w8a8(settings, rule, matrix)
    is_packed = matrix.codes != matrix.name
    if not is_packed and rule.bits not in (4, 8):
        refuse(settings, str(rule))
    zero_points: ZeroPoints = (
        "no" if rule.symmetric and not matrix.find("weight_zero_point") else "yes"
    )
    layout: Layout = "packed" if is_packed else "bytes"
    bits = None if is_packed else rule.bits
    encoding = claims.integers(settings, matrix, layout, [rule.span], zero_points, bits)
    if (encoding.bits, zero_points, rule.inputs) == (4, "no", "dynamic float8 per token"):
        return dataclasses.replace(encoding, scheme="int4_w4a8")
    return encoding


def _w8a8(settings: Config, rule: _Rule, matrix: StoredMatrix) -> Encoding:
    if rule.bits != 8 or not rule.symmetric or matrix.codes != matrix.name:
        refuse(settings, str(rule))
    span = matrix.span_of_scales([rule.span], FP8_SPANS) or rule.span
    if rule.is_float and (rule.inputs is None or span not in FP8_SCHEMES):
        return Encoding("bytes", "fp8_block", matrix.block(span), dequantized=True)
    if (scheme := _W8A8.get((rule.is_float, span, rule.inputs))) is None:
        refuse(settings, str(rule._replace(span=span)))
    static = rule.inputs == "static float8 per tensor"
    return Encoding("bytes", scheme, matrix.block(span), static_input=static)


def _best_targets(settings: Config, modules: list[str], targets: Mapping[str, _Rule]) -> list[str]:
    """As compressed-tensors ranks them: a name, then the patterns in sorted order, then a class."""
    patterns = sorted(target for target in targets if target.startswith("re:"))
    unnamed = [module for module in modules if module not in targets]
    bare = [pattern.removeprefix("re:") for pattern in patterns]
    found = first_matches(bare, unnamed, f"among the targets in {settings.path}")
    matched = {
        n: "Linear" if i is None else patterns[i] for n, i in zip(unnamed, found, strict=True)
    }
    best = [matched.get(module, module) for module in modules]
    for module, target in zip(modules, best, strict=True):
        if target not in targets:
            raise ValueError(
                f"{module} fits several of the config_groups in {settings.path}, and none of "
                "them has it among its targets."
            )
    return best
