"""The `moe-jax` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

import jax.numpy as jnp
from rich.console import Console

from moe_jax.cli import bench, run, tune
from moe_jax.device import device_of

_COMMANDS = {
    "run": (run, "Run one layer; show its backend, error, expert load and time."),
    "bench": (bench, "Time fused_moe beside lax.ragged_dot and the hardware's floor."),
    "tune": (tune, "Search for a layer's fastest tiles, and save them for it to load."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a result was wrong or a case failed, and 2 on bad input."""
    parser = argparse.ArgumentParser("moe-jax", description="A Mixture-of-Experts layer for JAX.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(main=module.main)
        module.add_options(command)
    args = parser.parse_args(argv)
    try:
        _check_device(args.backend)
        # Without markup, since shapes and messages are full of square brackets.
        return args.main(args, Console(markup=False, highlight=False))
    except (ValueError, TypeError, OSError) as error:
        print(f"moe-jax {args.command}: error: {error}", file=sys.stderr)
        return 2


def _version() -> str:
    try:
        return importlib.metadata.version("moe-jax")
    except importlib.metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"


def _check_device(backend: str) -> None:
    """The library lets kernels be lowered for a GPU that is not here. A command must run them."""
    device = device_of(jnp.zeros(()))
    if backend == "mosaic" and not device.is_hopper:
        need = "a Hopper GPU (H100, H200)"
    elif backend == "triton" and not device.is_gpu:
        need = "an NVIDIA GPU"
    else:
        return
    raise ValueError(
        f"The {backend} backend needs {need}, and the device is {device.kind}. Try --backend auto."
    )
