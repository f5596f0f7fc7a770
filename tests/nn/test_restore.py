import functools
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import nnx
from jax.sharding import NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

from moe_jax.nn import restore
from tests.nn import released
from tests.nn.layers import make_layer
from tests.nn.storage import bits, save
from tests.routing.oracle import relative_error


def placed(tree, sharding):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


@functools.cache
def abstract(name):
    """On the CPU, where the layers were saved."""
    layer = nnx.eval_shape(lambda: released.build(name))
    return placed(layer, SingleDeviceSharding(jax.devices("cpu")[0]))


@pytest.mark.parametrize("name", released.NAMES)
def test_released_state_opens_and_gives_its_output(name):
    graph, target = nnx.split(abstract(name))
    state = restore(released.FOLDER / name, target)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        assert bits(checkpointer.restore(released.FOLDER / name, target)) == bits(state)
    expected = np.load(released.FOLDER / f"{name}.npy")
    assert relative_error(released.output(nnx.merge(graph, state)), expected) < 1e-5


def test_a_seed_gives_the_released_values():
    saved = restore(released.FOLDER / "hash", abstract("hash"))
    drawn = nnx.jit(lambda: released.build("hash"))()
    errors = jax.tree.map(relative_error, nnx.state(drawn), nnx.state(saved))
    assert max(jax.tree.leaves(errors)) < 1e-6


def test_no_layer_opens_as_another():
    for saved, wanted in itertools.permutations(released.NAMES, 2):
        with pytest.raises(ValueError, match="does not fit the target"):
            restore(released.FOLDER / saved, nnx.state(abstract(wanted)))


@pytest.mark.parametrize(
    ("saved", "wanted", "message"),
    [
        ("int4_zero_points", "int4_w4a16", "w13.value.zero_points is stored, but the target lacks"),
        ("fp8_static", "fp8_tensor", "w2.value.input_scale is stored, but the target lacks"),
        ("fp8_tensor", "fp8_static", "w2.value.input_scale is not stored"),
        ("int8_block", "fp8_block", r"data is stored as int8\[.*not float8_e4m3fn\["),
        ("fp8_block", "fp8_tensor", r"w13.value.scales is stored as float32\[3, 2, 2, 1\]"),
    ],
)
def test_a_mismatch_is_named(saved, wanted, message):
    with pytest.raises(ValueError, match=message):
        restore(released.FOLDER / saved, nnx.state(abstract(wanted)))


def test_any_tree_opens_from_a_relative_path_and_floats_are_cast(tmp_path, monkeypatch):
    layer = make_layer()
    optimizer = nnx.Optimizer(layer, optax.adam(1e-3), wrt=nnx.Param)
    tree = {"layers": [nnx.state(layer)], "optimizer": nnx.state(optimizer), "step": 7}
    save(tmp_path / "run", tree | {"key": jax.random.key(5)})
    monkeypatch.chdir(tmp_path)

    target = jax.tree.map(lambda leaf: leaf * 0, tree) | {"key": jax.random.key(0)}
    target["layers"] = jax.tree.map(lambda a: a.astype(jnp.bfloat16), target["layers"])
    opened = restore("run", target | {"optimizer": optimizer})

    assert (opened["step"], opened["key"]) == (7, jax.random.key(5))
    assert isinstance(opened["optimizer"], nnx.Optimizer)
    assert bits(opened["optimizer"]) == bits(tree["optimizer"])
    assert bits(opened["layers"]) == bits(jax.tree.map(lambda a: a.astype(jnp.bfloat16), layer))


def test_the_targets_shardings_are_honoured(tmp_path):
    state = nnx.state(make_layer())
    path, mesh = save(tmp_path / "layer", state), jax.make_mesh((2,), ("expert",))
    sharding = NamedSharding(mesh, P("expert"))
    without_devices = placed(state, NamedSharding(mesh.abstract_mesh, P("expert")))
    with jax.set_mesh(mesh):
        opened = [restore(path, without_devices)]
    opened += [restore(path, placed(state, sharding))]
    for tree in opened:
        assert bits(tree) == bits(state)
        assert {leaf.sharding for leaf in jax.tree.leaves(tree)} == {sharding}
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        restore(path, without_devices)


@pytest.mark.parametrize("name", ["", "missing"])
def test_a_folder_without_state_is_named(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        restore(tmp_path / name, {})


def test_orbax_is_needed_only_by_the_call():
    program = "import sys; sys.modules['orbax'] = None; import moe_jax.nn as n; n.restore('a', {})"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'restore needs Orbax: pip install "moe-jax[orbax]"' in result.stderr
