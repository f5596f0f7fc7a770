"""The command-line options that say which cases to measure."""

import argparse
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_jax.bench.cases import (
    DTYPES,
    MAX_CASES,
    MAX_TOKENS,
    SHAPES,
    Case,
    Shape,
    check_size,
    parse_shape,
)
from moe_jax.files import user_path
from moe_jax.quant.schemes import SCHEMES

_SHORT_NAMES = {"int4": "int4_w4a16"}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def token_count(text: str) -> int:
    if (count := positive(text)) > MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"{text} is above the limit of {MAX_TOKENS:,} tokens")
    return count


def path_argument(text: str) -> Path:
    try:
        return user_path(text)
    except FileNotFoundError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def full_scheme_name(text: str) -> str:
    return _SHORT_NAMES.get(text, text)


def _token_counts(text: str) -> list[int]:
    return [token_count(item) for item in text.split(",")]


def _shapes(text: str) -> list[Shape]:
    try:
        return [parse_shape(item) for item in text.split(",")]
    except ValueError as error:  # argparse shows the message of its own error type only.
        raise argparse.ArgumentTypeError(str(error)) from error


def _schemes(text: str) -> list[str]:
    names = [full_scheme_name(item) for item in text.split(",")]
    for name in names:
        if name not in (*DTYPES, *SCHEMES):
            known = ", ".join((*DTYPES, *SCHEMES))
            raise argparse.ArgumentTypeError(f"Unknown scheme {name!r}. Known: {known}.")
    return names


def add_schemes_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schemes", type=_schemes, help=f"comma-separated: bf16, {', '.join(SCHEMES)}"
    )


def add_layer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="default: %(default)s")
    parser.add_argument("--backend", default="auto", help="default: %(default)s")


def add_case_options(parser: argparse.ArgumentParser, *, needs_shapes: bool = False) -> None:
    add = parser.add_argument
    add(
        "--shapes",
        type=_shapes,
        required=needs_shapes,
        help=f"comma-separated: HxIxExk, or {', '.join(SHAPES)}",
    )
    add("--tokens", type=_token_counts, help="comma-separated batch sizes")
    add("--backward", action="store_true", help="time the forward pass and all gradients")
    add(
        "--routing",
        default="uniform",
        help="uniform (the default), skewed, or an .npz file with ids [layers, tokens, k]",
    )


def chosen_schemes(args: argparse.Namespace) -> list[str]:
    if args.schemes and args.dtype != "bf16":
        raise ValueError(f"Give --schemes or --dtype {args.dtype}: quantised cases run in bf16.")
    return args.schemes or [args.dtype]


def chosen_cases(
    args: argparse.Namespace, schemes: Sequence[str], shapes: Sequence[Shape], tokens: Sequence[int]
) -> list[Case]:
    """Each scheme, shape and batch size; `shapes` and `tokens` stand in for options not given."""
    axes: list[Any] = [schemes, args.shapes or shapes, args.tokens or tokens]
    axes = [dict.fromkeys(axis) for axis in axes]
    if (total := math.prod(map(len, axes))) > MAX_CASES:
        raise ValueError(f"These options make {total:,} cases, above the limit of {MAX_CASES:,}.")
    for shape, count in itertools.product(*axes[1:]):
        check_size(shape, count)
    return [
        Case(shape, count, scheme, args.backward, args.routing)
        for scheme, shape, count in itertools.product(*axes)
    ]
