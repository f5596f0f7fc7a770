"""The `moe-jax` command."""

import argparse
import sys
from collections.abc import Sequence

from rich.console import Console

from moe_jax.cli import bench, run, tune

_COMMANDS = {
    "run": (run, "Run one layer; show its backend, error, expert load and time."),
    "bench": (bench, "Time fused_moe beside lax.ragged_dot and the hardware's floor."),
    "tune": (tune, "Search for a layer's fastest tiles, and save them for it to load."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a result was wrong or a case failed, and 2 on bad input."""
    parser = argparse.ArgumentParser("moe-jax", description="A Mixture-of-Experts layer for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(main=module.main)
        module.add_options(command)
    args = parser.parse_args(argv)
    try:
        # Without markup, since shapes and messages are full of square brackets.
        return args.main(args, Console(markup=False, highlight=False))
    except (ValueError, TypeError, OSError) as error:
        print(f"moe-jax {args.command}: error: {error}", file=sys.stderr)
        return 2
