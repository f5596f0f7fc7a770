"""The routing of a benchmark's inputs. It is made in NumPy, so peers get the very same."""

import functools
import zipfile
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from moe_jax.bench.cases import Case

# The spread of the experts' mean logits under "skewed". At Granite's shape it gives the busiest
# expert about the 2.65 times the mean load that it has in that model.
_SKEW = 0.55


def choices(case: Case) -> tuple[Int[np.ndarray, "rotations T k"], Float[np.ndarray, "... T k"]]:
    """The int32 ids and float32 weights of each of the case's rotated inputs."""
    return _choices(Case(case.shape, case.tokens, routing=case.routing))


@functools.cache  # A large batch takes seconds, and every scheme and pass has the same.
def _choices(case: Case) -> tuple[np.ndarray, np.ndarray]:
    shape, rng = case.shape, np.random.default_rng(case.tokens)
    logits = rng.standard_normal((case.rotations, case.tokens, shape.experts), np.float32)
    if case.routing == "skewed":
        logits += _SKEW * rng.standard_normal((case.rotations, 1, shape.experts), np.float32)
    if case.routing in ("uniform", "skewed"):
        ids = np.argsort(-logits)[..., : shape.top_k]
    else:
        ids = _replayed(case)
    odds = np.exp(np.take_along_axis(logits, ids, axis=-1))
    return ids.astype(np.int32), odds / odds.sum(-1, keepdims=True)


def _replayed(case: Case) -> Int[np.ndarray, "rotations T k"]:
    """Runs of consecutive tokens from layers spread over a recording, repeated if it is short."""
    ids, shape = _recording(Path(case.routing)), case.shape
    layers, length, top_k = ids.shape
    if top_k != shape.top_k or ids.min() < 0 or ids.max() >= shape.experts:
        raise ValueError(
            f"{case.routing} has k={top_k} and ids from {ids.min()} to {ids.max()}, but "
            f"{shape.name} has k={shape.top_k} and E={shape.experts}."
        )
    rotation = np.arange(case.rotations)[:, None]
    tokens = rotation * length // case.rotations + np.arange(case.tokens)
    layer = (2 * rotation + 1) * layers // (2 * case.rotations)  # The middle of an equal share.
    return ids[layer, tokens % length]


def _recording(path: Path) -> Int[np.ndarray, "layers tokens k"]:
    need = "'uniform', 'skewed', or an .npz file with integer `ids` [layers, tokens, k]"
    try:
        with path.expanduser().open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            ids = archive["ids"]
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot read routing from {path} ({error}). Give {need}.") from error
    if ids.ndim != 3 or ids.size == 0 or not np.issubdtype(ids.dtype, np.integer):
        raise ValueError(f"{path} has {ids.dtype} ids of shape {ids.shape}. Give {need}.")
    return ids
