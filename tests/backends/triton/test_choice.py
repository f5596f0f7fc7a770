"""When the backend is chosen, when it refuses, and which tiles it takes."""

import functools
import sys

import jax
import pytest

from moe_jax import choose_backend, fused_moe, quantize
from moe_jax.backends import triton
from moe_jax.backends.base import Problem
from moe_jax.backends.triton.extra import trouble
from moe_jax.compat import HAS_MOSAIC
from moe_jax.tiling import Tiling
from tests.cards import on_card
from tests.layers import assert_close, random_layer, with_gradients


def choice_on(kind, dtype="bfloat16", scheme=None):
    found = []

    def choose(layer):
        experts = quantize(layer.experts, scheme) if scheme else layer.experts
        found.append(choose_backend(layer.x, experts))

    with on_card(kind):
        jax.eval_shape(choose, random_layer(dtype=dtype))
    return found[0]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kind", "call", "name", "reason"),
    [
        ("NVIDIA A100-SXM4-80GB", {}, "triton", "mosaic needs a Hopper GPU"),
        ("NVIDIA GeForce RTX 4090", {"scheme": "fp8_block"}, "triton", "RTX 4090"),
        ("NVIDIA H200", {"dtype": "float32"}, "triton", "not float32" if HAS_MOSAIC else "jax"),
        ("NVIDIA A10G", {"scheme": "fp8_block"}, "xla", "needs sm_89 or newer, and NVIDIA A10G is"),
        ("Tesla T4", {}, "xla", "from sm_80 (Ampere) on, not Tesla T4"),
        ("AMD Instinct MI300X", {}, "xla", "needs an NVIDIA GPU"),
    ],
)
def test_auto_takes_it_where_mosaic_cannot_serve(kind, call, name, reason):
    choice = choice_on(kind, **call)
    assert choice.name == name
    assert reason in choice.reason


@pytest.mark.triton
def test_a_call_traced_for_a_gpu_still_runs_on_the_cpu():
    layer = jax.device_put(random_layer(), jax.devices("cpu")[0])
    with on_card("NVIDIA L40S"):
        assert "moe_gemm" in str(jax.make_jaxpr(fused_moe)(*layer))
        assert_close(fused_moe(*layer), fused_moe(*layer, backend="xla"), 1e-6)


@pytest.fixture
def loading_afresh():
    trouble.cache_clear(), triton.load.cache_clear()
    yield
    trouble.cache_clear(), triton.load.cache_clear()


@pytest.mark.parametrize(
    ("version", "message"), [((0, 11, 2), "its extra is missing"), ((0, 12, 1), "jax 0.11 only")]
)
def test_an_unusable_extra_is_explained(monkeypatch, loading_afresh, version, message):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    monkeypatch.setattr(jax, "__version_info__", version)

    with pytest.raises(ValueError, match=rf'{message}.*pip install "\.\[triton\]"'):
        fused_moe(*random_layer(), backend="triton")
    choice = choice_on("NVIDIA L40S")
    assert choice.name == "xla"
    assert message in choice.reason


@pytest.mark.triton
def test_it_is_traced_under_strict_promotion():
    layer = random_layer(dtype="bfloat16", bias=True)
    step = functools.partial(with_gradients, dy=layer.x, backend="triton")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "moe_wgrad" in str(jax.make_jaxpr(step)(layer))


def trace_with(tiling, tokens):
    run = functools.partial(fused_moe, backend="triton", tiles=tiling)
    return str(jax.make_jaxpr(run)(*random_layer(tokens, dtype="bfloat16")))


@pytest.mark.triton
@pytest.mark.parametrize("tokens", [1, 4000])
def test_the_tuners_candidates_reach_the_kernels(tokens):
    bfloat16 = jax.numpy.dtype("bfloat16")
    tiling = triton.load().tuner.candidates(Problem(bfloat16, bfloat16, 5, (24, 16)), 3 * tokens)[1]

    traced = trace_with(tiling, tokens)

    for columns in (tiling.up_features, tiling.down_features):
        assert f"Tiles(rows={tiling.rows}, columns={columns}," in traced


@pytest.mark.triton
def test_tiles_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match=r"rows in \(16, 32, 64, 128\).*not 48"):
        trace_with(Tiling(rows=48), 1)
    with on_card("NVIDIA L4"), pytest.raises(ValueError, match="do not fit the 99 KiB"):
        trace_with(Tiling(rows=128, up_features=256), 1)
