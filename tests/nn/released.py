"""The layers in `saved/`, which version 0.1.0 saved. They must open for good.

To add one, run this file with a released version of the package on the path.
"""

import pathlib

import jax
import numpy as np
import orbax.checkpoint
from flax import nnx

from moe_jax import MoE

FOLDER = pathlib.Path(__file__).with_name("saved")
X = np.random.default_rng(0).normal(size=(3, 136)).astype(np.float32)
TOKEN_IDS = np.array([4, 0, 2])

_PARTS = {
    "use_bias": True,
    "use_router_bias": True,
    "shared_size": 4,
    "use_shared_gate": True,
    "bias_init": nnx.initializers.normal(0.5),
}
# A hash table and a selection bias exclude each other.
FLOATS = {"float": _PARTS | {"use_selection_bias": True}, "hash": _PARTS | {"hash_vocab_size": 5}}
_PLAIN = "fp8_tensor fp8_channel fp8_block int8_channel int8_block int8_w8a16 int4_w4a16 mxfp4"
QUANTIZED = {scheme: {"scheme": scheme} for scheme in _PLAIN.split()} | {
    "fp8_static": {"scheme": "fp8_tensor", "input_scales": (0.01, 0.02)},
    "int4_zero_points": {"scheme": "int4_w4a16", "group_size": 32, "zero_points": True},
}
NAMES = [*FLOATS, *QUANTIZED]


def build(name):
    """H spans two blocks of scales."""
    layer = MoE(136, 8, 3, 2, **FLOATS.get(name, {"shared_size": 4}), rngs=nnx.Rngs(0))
    if layer.selection_bias is not None:
        layer.selection_bias[...] = np.float32([0.3, 0, -0.3])
    return layer.quantized(**QUANTIZED[name]) if name in QUANTIZED else layer


@jax.jit
def output(layer):
    return layer(X, token_ids=TOKEN_IDS)


if __name__ == "__main__":
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        for name in (name for name in NAMES if not (FOLDER / name).exists()):
            layer = build(name)
            checkpointer.save(FOLDER.absolute() / name, nnx.state(layer))
            checkpointer.wait_until_finished()
            (FOLDER / name / "commit_success.txt").write_text("")  # It holds this machine's path.
            np.save(FOLDER / f"{name}.npy", output(layer))
