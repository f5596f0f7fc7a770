"""The verdict on training through a scheme's rounding."""

import numpy as np
import pytest

from benchmarks.train_schemes import holds


@pytest.mark.parametrize(
    ("scheme", "trained", "verdict"),
    [
        ("fp8_block", 2.14, True),
        ("fp8_block", 2.16, False),
        ("int4_w4a16", 2.29, True),
        ("int4_w4a16", 2.31, False),
        ("fp8_block", np.nan, False),
    ],
)
def test_fp8_is_held_to_the_seeds_spread_and_int4_to_rounding_afterwards(scheme, trained, verdict):
    served = {("bf16", "bf16"): [2.0, 2.1], ("bf16", scheme): [2.3], (scheme, scheme): [trained]}
    assert holds(scheme, {key: np.array(losses) for key, losses in served.items()}) is verdict
