"""The `moe-jax` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from moe_jax.bench.output import end_on_ctrl_c
from moe_jax.bench.results import OUT_OF_MEMORY, describe
from moe_jax.cli import bench, inspect, run, tune
from moe_jax.cli.progress import plain_console
from moe_jax.device import device_of
from moe_jax.files import is_stdout
from moe_jax.runner.registry import check_device

_COMMANDS = {
    "run": (run, "Run one layer; show its backend, error, expert load and time."),
    "inspect": (inspect, "Say what a checkpoint's MoE layers are, from its config and headers."),
    "bench": (bench, "Time fused_moe beside lax.ragged_dot and the hardware's floor."),
    "tune": (tune, "Search for a layer's fastest tiles, and save them for it to load."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a result was wrong or a case failed, and 2 on bad input."""
    if argv is None:  # A program that calls with arguments of its own keeps its KeyboardInterrupt.
        end_on_ctrl_c()
    parser = argparse.ArgumentParser("moe-jax", description="A Mixture-of-Experts layer for JAX.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(main=module.main, out=None)
        module.add_options(command)
    args = parser.parse_args(argv)
    try:
        if "backend" in args:
            check_device(args.backend, device_of(jnp.zeros(())))
        # JSON on the standard output has it to itself, so that it can be piped.
        return args.main(args, plain_console(stderr=args.out is not None and is_stdout(args.out)))
    except (ValueError, TypeError, OSError) as error:
        message, status = str(error), 2
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if describe(error) != OUT_OF_MEMORY:
            raise
        message, status = f"{OUT_OF_MEMORY}. Try fewer tokens, or a smaller layer.", 1
    print(f"moe-jax {args.command}: error: {message}", file=sys.stderr)
    return status


def _version() -> str:
    try:
        return importlib.metadata.version("moe-jax")
    except importlib.metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"
