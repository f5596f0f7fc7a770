"""The routing of a benchmark's inputs. It is made in NumPy, so peers get the very same."""

import functools
import zipfile
import zlib

import numpy as np
from jaxtyping import Float, Int

from moe_jax.bench.cases import Case
from moe_jax.files import Name, user_path

# The spread of the experts' mean logits under "skewed". At Granite's shape it gives the busiest
# expert about the 2.65 times the mean load that it has in that model.
_SKEW = 0.55
_MAX_RECORDING = 2**30  # bytes, unpacked.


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
    ids, shape = recording(case.routing), case.shape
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


def recording(path: Name) -> Int[np.ndarray, "layers tokens k"]:
    need = "'uniform', 'skewed', or an .npz file with integer `ids` [layers, tokens, k]"
    try:
        with zipfile.ZipFile(user_path(path)) as archive, archive.open("ids.npy") as member:
            if archive.getinfo("ids.npy").file_size > _MAX_RECORDING:
                raise ValueError(f"its ids are larger than the limit of {_MAX_RECORDING >> 30} GiB")
            ids = np.lib.format.read_array(member)
    except (OSError, KeyError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read routing from {path} ({error}). Give {need}.") from error
    if ids.ndim != 3 or ids.size == 0 or not np.issubdtype(ids.dtype, np.integer):
        raise ValueError(f"{path} has {ids.dtype} ids of shape {ids.shape}. Give {need}.")
    return ids
