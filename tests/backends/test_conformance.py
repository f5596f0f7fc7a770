"""Every backend and path against the reference: outputs, and the gradient of every input."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Experts, Routing, fused_moe
from tests.backends.triton.marks import on_triton
from tests.layers import (
    ACTIVATIONS,
    TOLERANCE,
    assert_close,
    assert_conforms,
    in_float32,
    normal,
    on_gpu,
    random_layer,
    with_gradients,
)
from tests.stand_in import STAND_IN


@dataclasses.dataclass(frozen=True)
class Path:
    backend: str
    dtype: str
    fuse: bool = True

    @property
    def options(self):
        return {"backend": self.backend, "fuse": self.fuse}

    def widths(self, hidden, inner):
        """For a test that runs long: kernels need their tiles filled, but XLA's loop has none."""
        return (hidden // 8, inner // 8) if self.backend == "xla" else (hidden, inner)

    def __str__(self):
        return f"{self.backend}-{self.dtype}-{'fused' if self.fuse else 'staged'}"


FUSED = [
    Path("xla", "float32"),
    on_gpu(Path("mosaic", "bfloat16")),
    on_triton(Path("triton", "bfloat16")),
]
STAGED = [
    Path("xla", "float32", False),
    on_gpu(Path("mosaic", "bfloat16", False)),
    on_triton(Path("triton", "bfloat16", False)),
]
OTHERS = [
    Path("xla", "bfloat16"),
    Path("xla", "float16"),
    Path("reference", "bfloat16"),
    Path("reference", "float32", False),
    Path(STAND_IN, "float32"),
    Path(STAND_IN, "float32", False),
    on_gpu(Path("mosaic", "float16")),
    on_triton(Path("triton", "float16")),
    on_triton(Path("triton", "float32")),
]
fused_paths = pytest.mark.parametrize("path", FUSED, ids=str)
main_paths = pytest.mark.parametrize("path", FUSED + STAGED, ids=str)
all_paths = pytest.mark.parametrize("path", FUSED + STAGED + OTHERS, ids=str)


@fused_paths
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(path, name):
    activation = ACTIVATIONS[name]
    layer = random_layer(40, 128, 192, dtype=path.dtype, gated=activation.gated, bias=True)
    if activation.limit is not None:
        # A clamp's slope jumps, so rounding h would flip some. With these values h is exact.
        x = np.sign(layer.x) * (np.arange(128) % 8 == 0)
        w13, b13 = np.sign(layer.experts.w13) / 4, np.round(layer.experts.b13) / 4 + 1 / 8
        x, w13, b13 = (array.astype(layer.x.dtype) for array in (x, w13, b13))
        layer = layer._replace(x=x, experts=dataclasses.replace(layer.experts, w13=w13, b13=b13))
    assert_conforms(layer, activation=activation, **path.options)


@all_paths
@pytest.mark.parametrize(
    ("weight_on_input", "combine"), [(False, True), (True, True), (False, False), (True, False)]
)
def test_every_option_with_biases_skipped_slots_and_ragged_sizes(path, weight_on_input, combine):
    layer = random_layer((2, 11), 72, 40, dtype=path.dtype, bias=True)
    layer.routing.ids[0, :4] = [[0, -1, 5], [-1, -1, -1], [3, 3, 1], [2**31 - 1, -(2**31), 4]]
    layer.routing.weights[0, 1] = np.nan

    got = assert_conforms(layer, weight_on_input=weight_on_input, combine=combine, **path.options)

    for name in ("y", "x", "weights"):
        assert not got[name][0, 1].any()


@fused_paths
@pytest.mark.parametrize(
    "shape",
    [
        (1, 64, 64, 8, 2),
        (1, 8, 8, 1, 1),
        (33, 72, 40, 5, 5),
        (50, 136, 264, 60, 3),
        (300, 328, 136, 4, 1),
        (700, 264, 200, 3, 2),
    ],
    ids=str,
)
def test_awkward_shapes(path, shape):
    assert_conforms(random_layer(*shape, dtype=path.dtype), **path.options)


@fused_paths
def test_thousands_of_experts(path):
    layer = random_layer(70, *path.widths(64, 32), 4096, 2, dtype=path.dtype)
    assert_conforms(layer, **path.options)


@main_paths
def test_no_tokens(path):
    got = with_gradients(random_layer(0, dtype=path.dtype), **path.options)
    assert got["y"].shape == (0, 24)
    assert not got["w13"].any()


@main_paths
def test_uneven_groups_and_idle_experts(path):
    layer = random_layer(257, 72, 40, 4, 1, dtype=path.dtype, bias=True)
    # The first case uses every expert, so that stale results would show in the others.
    for sizes in ([64, 64, 64, 65], [0, 5, 0, 3], [0, 0, 0, 0], [1, 127, 129, 0], [0, 0, 257, 0]):
        ids = np.repeat([0, 1, 2, 3, -1], [*sizes, 257 - sum(sizes)])
        ids = np.random.default_rng(0).permutation(ids)[:, None]

        got = assert_conforms(layer.with_ids(ids), **path.options)

        for name in ("w13", "w2", "b13", "b2"):
            assert not np.asarray(got[name])[np.equal(sizes, 0)].any()


@all_paths
def test_nans_that_no_slot_uses_have_no_effect(path):
    clean = random_layer((2, 11), 72, 40, dtype=path.dtype, bias=True)
    clean.routing.ids[np.isin(clean.routing.ids, (0, 4))] = -1
    clean.routing.ids[1, 5:] = -1
    dirty, dy = jax.tree.map(np.copy, clean), normal(8, clean.x.shape, "bfloat16")
    options = {"weight_on_input": False, "combine": True, **path.options}
    expected = with_gradients(clean, dy.copy(), **options)
    for array in jax.tree.leaves(dirty.experts):
        array[[0, 4]] = np.nan
    dirty.x[1, 5:] = dy[1, 5:] = np.nan

    assert_close(with_gradients(dirty, dy, **options), expected, 0)


@main_paths
def test_a_nan_token_spoils_only_its_own_row_and_experts(path):
    layer = random_layer(257, 72, 40, 4, 1, dtype=path.dtype, bias=True)
    expected = with_gradients(layer, **path.options)
    spoiled = jax.tree.map(np.copy, layer)
    token = np.argmax(layer.routing.ids[:, 0] == 2)  # The row just after expert 1's last.
    spoiled.x[token] = np.nan

    got = with_gradients(spoiled, **path.options)

    assert np.isnan(got["y"][token]).all()
    for name, index in {"y": token, "x": token, "w13": 2, "w2": 2}.items():
        assert_close(np.delete(got[name], index, 0), np.delete(expected[name], index, 0), 0)


@main_paths
def test_the_same_call_gives_the_same_bits(path):
    layer = random_layer(200, *path.widths(128, 64), 12, 8, dtype=path.dtype, bias=True)
    first = with_gradients(layer, **path.options)
    for _ in range(20):
        assert_close(with_gradients(layer, **path.options), first, 0)


@fused_paths
def test_float32_parameters_with_bfloat16_tokens(path):
    layer = random_layer((2, 11), 72, 40, dtype="bfloat16", bias=True)
    assert_conforms(layer._replace(experts=in_float32(layer.experts)), **path.options)


@fused_paths
def test_gate_and_up_may_share_an_axis(path):
    x, routing, experts = random_layer(dtype=path.dtype, bias=True)
    w13, b13 = experts.w13.reshape(5, 32, 24), experts.b13.reshape(5, 32)
    joined = fused_moe(x, routing, Experts(w13, experts.w2, b13, experts.b2), **path.options)
    assert_close(joined, fused_moe(x, routing, experts, **path.options), 0)


@fused_paths
def test_weight_on_input_scales_the_token_and_nothing_else(path):
    x, routing, experts = random_layer(k=1, dtype=path.dtype)
    half, whole = (Routing(routing.ids, np.full((19, 1), w, np.float32)) for w in (0.5, 1))

    got = fused_moe(x, half, experts, weight_on_input=True, **path.options)

    expected = fused_moe(jnp.asarray(x) / 2, whole, experts, backend="reference")
    assert_close(got, expected, TOLERANCE[path.dtype])
