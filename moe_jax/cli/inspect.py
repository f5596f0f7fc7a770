"""`moe-jax inspect`: a checkpoint's MoE layers, from its config and headers alone."""

import argparse
import itertools
import math
import re
from collections.abc import Iterable

from rich.console import Console

from moe_jax.activation import Activation
from moe_jax.checkpoints.files import open_files
from moe_jax.checkpoints.spec import LayerSpec
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.checkpoints.survey import Finding, survey
from moe_jax.cli.progress import print_rows

Rows = dict[str, str]

_MATRICES = {"w13": "experts", "w2": "experts", "shared_w13": "shared", "shared_w2": "shared"}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint's folder or Hub id")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hub id")


def main(args: argparse.Namespace, console: Console) -> int:
    checkpoint = Checkpoint(open_files(args.model, args.revision), headers_only=True)
    findings, count = survey(checkpoint), len(checkpoint.kinds)
    refused = [layer for layer, finding in findings.items() if finding.refusal]
    loading = sum(finding.nbytes or 0 for finding in findings.values())
    summary = {
        "model": f"{args.model}: {checkpoint.config.get('model_type', str)}, {count} layers",
        "moe": _spans(checkpoint.moe_layers) or "none",
        "draft": _spans(layer for layer in findings if layer >= count),
        "total": f"{_bytes(loading)} in the layers that load" if loading else "",
        "refused": _spans(refused),
    }
    alike: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for layer, finding in findings.items():
        alike.setdefault(tuple(_describe(layer, finding).items()), []).append(layer)

    _print(console, summary)
    for rows, layers in alike.items():
        console.print()
        _print(console, {"layers": _spans(layers), **dict(rows)})
    return int(bool(refused))


def _describe(layer: int, finding: Finding) -> Rows:
    rows = {} if finding.spec is None else _settings(finding.spec)
    if finding.spec is not None:
        count = sum(map(math.prod, finding.spec.state_shapes().values()))
        held = "" if finding.nbytes is None else f"{_bytes(finding.nbytes)} for "
        rows |= {"format": _formats(finding.formats), "memory": f"{held}{count:,} values a layer"}
    # Without its number, the layers that are refused for one cause are told of together.
    refusal = re.sub(rf"(?<=layers\.){layer}\b|(?<=layer ){layer}\b", "N", finding.refusal or "")
    return rows | {"note": " ".join(finding.notes), "refused": refusal}


def _settings(spec: LayerSpec) -> Rows:
    choice = f"a table of {spec.hash_vocab_size} token ids" if spec.hash_vocab_size else "score"
    shared = spec.shared_activation
    return {
        "experts": _phrases(
            f"E={spec.num_experts} H={spec.hidden_size} I={spec.intermediate_size}",
            _activation(spec.activation),
            spec.use_bias and "biases",
            spec.latent_size and f"at a latent width of {spec.latent_size}",
            spec.use_latent_norm and "their sum normed",
            spec.identity_experts and f"{spec.identity_experts} identity experts besides",
        ),
        "routing": _phrases(
            f"k={spec.top_k} by {choice}",
            spec.score if spec.sparsemixer is None else f"sparsemixer of {spec.sparsemixer:g}",
            spec.use_router_norm and "normed input",
            spec.use_router_bias and "router bias",
            spec.logit_cap and f"logits capped at {spec.logit_cap:g}",
            spec.use_selection_bias and "selection bias",
            spec.num_groups > 1 and f"{spec.top_groups} of {spec.num_groups} groups",
            spec.renormalize and "renormalised",
            spec.use_expert_scale and "a scale for each expert",
            spec.scale != 1 and f"times {spec.scale:g}",
            spec.weight_on_input and "weight on input",
        ),
        "shared": _phrases(
            spec.shared_size and f"I={spec.shared_size}",
            shared and _activation(shared),
            spec.use_shared_bias and "biases",
            spec.use_shared_gate and "gated",
            spec.shared_scale != 1 and f"times {spec.shared_scale:g}",
        ),
    }


def _activation(activation: Activation) -> str:
    plain = vars(Activation(activation.name))
    changes = [f"{key}={value}" for key, value in vars(activation).items() if value != plain[key]]
    return f"{activation.name} ({', '.join(changes)})" if changes else str(activation.name)


def _formats(formats: dict[str, str]) -> str:
    parts: dict[str, dict[str, None]] = {}
    for name, kind in formats.items():
        if name == "router" or name in _MATRICES:
            parts.setdefault(_MATRICES.get(name, name), {})[kind] = None
    return "; ".join(f"{part} {' and '.join(kinds)}" for part, kinds in parts.items())


def _phrases(*phrases: object) -> str:
    return ", ".join(str(phrase) for phrase in phrases if phrase)


def _spans(layers: Iterable[int]) -> str:
    """Such as "1, 3-5"."""
    runs = itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    spans = ([layer for _, layer in run] for _, run in runs)
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _bytes(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _print(console: Console, rows: Rows) -> None:
    """A tensor's name may hold anything, and a terminal must not act on it."""
    printable = {
        name: "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
        for name, text in rows.items()
        if text
    }
    print_rows(console, printable)
