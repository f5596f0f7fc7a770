"""`python -m moe_jax` is the `moe-jax` command."""

import sys

from moe_jax.cli import main

sys.exit(main())
