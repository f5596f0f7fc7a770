"""`tiles=` reaches the kernels from every call that takes it, or the caller is told why not."""

import functools
import warnings

import jax
import numpy as np
import pytest
from flax import nnx

from moe_jax import Tiling, expert_parallel, fused_moe
from moe_jax.nn import MoE
from moe_jax.tuning.record import tiling_for
from tests.checkpoints.folders import FIXTURES
from tests.layers import assert_close, normal, random_layer
from tests.nn.layers import abstract_layer, make_layer
from tests.parallel.meshes import lay_out, make_mesh
from tests.tuning.tunable import REFUSED, TUNABLE, WORKLOAD, entry, tuning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAYER = random_layer()  # 19 tokens.


@functools.cache
def plain():
    return np.asarray(fused_moe(*LAYER, backend="reference"))


@pytest.mark.parametrize("tiles", [Tiling(up_features=3), tuning(entry(4, 2), entry(16, 3))])
def test_tiles_pass_through_jit_and_reach_the_steps(tiles):
    run = jax.jit(lambda layer, tiles: fused_moe(*layer, backend=TUNABLE, tiles=tiles))

    assert_close(run(LAYER, tiles), 3 * plain(), 1e-5)


@pytest.mark.parametrize(
    ("tokens", "top_k", "factor"),
    [(8, 3, 1), (23, 3, 1), (24, 3, 2), (25, 3, 2), (72, 3, 2), (108, 1, 3)],
)
def test_the_entry_with_the_nearest_slots_by_ratio_serves(tokens, top_k, factor):
    held = tuning(entry(16, 1), entry(36, 2), entry(108, 3, top_k=1))

    assert tiling_for(held, WORKLOAD, tokens, top_k).up_features == factor


@pytest.mark.parametrize("tokens", [7, 33, 511, 2049])
def test_far_from_every_entry_the_rule_holds_with_a_warning(tokens):
    with pytest.warns(UserWarning, match=f"nothing for T={tokens} .* has T=16 k=3, T=1024 k=3"):
        assert tiling_for(tuning(entry(16, 1), entry(1024, 2)), WORKLOAD, tokens, 3) == Tiling()


def test_entries_for_other_workloads_are_listed_and_not_used():
    others = {"device": "A100", "backend": "mosaic", "hidden": 16, "intermediate": 24}
    others |= {"experts": 6, "gated": False, "dtype": "float16", "scheme": "mxfp4"}
    held = tuning(*(entry(19, 3, **{field: value}) for field, value in others.items()))

    with pytest.warns(UserWarning, match="E=5 float32 with tunable on cpu, so .* has: .* on A100"):
        assert_close(fused_moe(*LAYER, backend=TUNABLE, tiles=held), plain(), 1e-5)


def test_auto_on_a_cpu_warns_and_runs():
    with pytest.warns(UserWarning, match="tiles has no effect: .* xla backend") as caught:
        assert_close(fused_moe(*LAYER, tiles=Tiling(up_features=3)), plain(), 1e-5)

    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "xla", "tiles": Tiling()}, ValueError, "xla backend has no tiles"),
        ({"backend": "reference", "tiles": tuning()}, ValueError, "reference backend has no tiles"),
        ({"backend": TUNABLE, "tiles": REFUSED}, ValueError, "no height of mine"),
        ({"backend": TUNABLE, "tiles": Tiling(), "fuse": False}, ValueError, "fuse=False"),
        ({"tiles": "tuning.json"}, TypeError, r"not str.*Tuning\.load"),
        ({"tiles": {"rows": 16}}, TypeError, "not dict"),
    ],
)
def test_tiles_that_cannot_be_honoured_raise(options, error, message):
    with pytest.raises(error, match=message):
        fused_moe(*LAYER, **options)


def test_on_a_mesh_the_entry_is_for_one_devices_tokens():
    layer, held = random_layer(tokens=16), tuning(entry(4, 2), entry(16, 3))
    mesh = make_mesh(data=4)
    per_token = jax.device_put(layer[:2], jax.NamedSharding(mesh, jax.P("data")))

    with jax.set_mesh(mesh):
        y = fused_moe(*per_token, layer.experts, backend=TUNABLE, tiles=held)

    assert_close(y, 2 * fused_moe(*layer, backend="reference"), 1e-5)


def test_under_expert_parallel_the_entry_is_for_one_ranks_experts():
    layer, mesh = random_layer(tokens=16, experts=10), make_mesh(expert=2)
    options = {"backend": TUNABLE, "tiles": tuning(entry(16, 3), entry(16, 2, experts=10))}

    y = expert_parallel(*lay_out(layer, mesh), mesh=mesh, **options)

    assert_close(y, 3 * fused_moe(*layer, backend="reference"), 1e-5)


def test_the_layer_uses_its_tiles_and_saves_none():
    x, held = normal(0, (4, 16)), tuning(entry(4, 3, 2, hidden=16, intermediate=8, experts=6))
    tuned, untuned = (make_layer(backend=TUNABLE, tiles=tiles) for tiles in (held, None))

    assert_close(nnx.jit(MoE.__call__)(tuned, x), 3 * nnx.jit(MoE.__call__)(untuned, x), 1e-5)
    assert jax.tree.structure(nnx.state(tuned)) == jax.tree.structure(nnx.state(untuned))


def test_a_quantised_shared_expert_is_not_held_to_the_routed_experts_tuning():
    sizes = {"hidden": 16, "intermediate": 8, "experts": 6, "scheme": "int8_w8a16"}
    layer = abstract_layer(backend=TUNABLE, tiles=tuning(entry(4, 3, 2, **sizes)), shared_size=8)

    with warnings.catch_warnings(action="error"):
        nnx.eval_shape(lambda layer: layer.quantized("int8_w8a16")(normal(0, (4, 16))), layer)


def test_a_loaded_layer_takes_tiles_and_a_path_is_refused_before_reading():
    layer = MoE.from_pretrained(FIXTURES / "olmoe", layer=0, backend=TUNABLE, tiles=REFUSED)

    with pytest.raises(ValueError, match="no height of mine"):
        nnx.eval_shape(MoE.__call__, layer, normal(0, (4, 16)))
    with pytest.raises(TypeError, match=r"Tuning\.load"):
        MoE.from_pretrained(FIXTURES / "missing", layer=0, tiles="tuning.json")
    with pytest.raises(TypeError, match=r"Tuning\.load"):
        abstract_layer(tiles="tuning.json")
