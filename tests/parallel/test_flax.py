"""`MoE` on a mesh: made, loaded and quantised shard by shard, and equal to the one-device layer."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax import MoE
from moe_jax.checkpoints.tensors import Tensors
from moe_jax.nn import initializers
from moe_jax.parallel import Prefill
from tests.checkpoints.folders import FIXTURES, QUANTIZED, Checkpoint
from tests.layers import assert_close, normal
from tests.nn.layers import EVERYTHING, abstract_layer, call, make_layer
from tests.parallel.meshes import EXACT, make_mesh


def twin_on(mesh, layer, **options):
    """A layer made for the mesh, with the values of `layer`."""
    graph, state = nnx.get_abstract_model(
        lambda: MoE(16, 8, 6, 2, mesh=mesh, rngs=nnx.Rngs(0), **options), mesh
    )
    places, structure = jax.tree.flatten(state)
    values = jax.device_put(jax.tree.leaves(nnx.state(layer)), [a.sharding for a in places])
    return nnx.merge(graph, structure.unflatten(values))


def arrays_of(tree):
    """By name, without the variables' metadata, which depends on the mesh."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def assert_same_state(layer, other):
    states = (arrays_of(nnx.state(module)) for module in (layer, other))
    jax.tree.map(np.testing.assert_array_equal, *states)


def shard_shape(array):
    return array.addressable_shards[0].data.shape


@jax.jit
def training_step(layer, x, mask):
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def loss(params, x):
        y, aux = nnx.merge(graph, params, rest)(x, mask=mask, return_aux=True)
        losses = aux.balance_loss, aux.sequence_balance_loss, aux.z_loss
        return (y**2).mean() + sum(losses), (y, losses, aux.counts, aux.dropped)

    return arrays_of(jax.grad(loss, (0, 1), has_aux=True)(params, x))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_output_losses_counts_and_gradients_are_those_of_one_device(kind):
    mesh, options = (
        make_mesh(kind, data=2, expert=2, tensor=2),
        EVERYTHING | {"backend": "reference"},
    )
    layer, batch = make_layer(**options), (normal(0, (4, 5, 16)), normal(1, (4, 5)) > -1)
    placed = (
        twin_on(mesh, layer, **options),
        *jax.device_put(batch, NamedSharding(mesh, P(("data", "expert")))),
    )

    compiled = training_step.lower(*placed).compile()

    assert_close(compiled(*placed), training_step(layer, *batch), EXACT)
    assert "all-gather" not in compiled.as_text()


def test_a_dispatchers_drops_are_reported_for_a_batch_that_lies_on_the_host():
    layer = make_layer()
    _, aux = call(
        twin_on(make_mesh(expert=2), layer, dispatch=Prefill(capacity=2)), normal(0, (8, 16))
    )
    sent = (np.asarray(aux.routing.ids).reshape(2, -1, 1) // 3 == np.arange(2)).sum(1)
    assert aux.dropped == np.maximum(sent - 2, 0).sum() > 0


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_parameters_are_drawn_in_shards_and_equal_those_of_one_device(kind):
    mesh, init = make_mesh(kind, expert=3, tensor=2), nnx.initializers.uniform(1)
    options = {"use_bias": True, "kernel_init": init, "bias_init": init}

    with jax.set_mesh(mesh):
        layer = MoE(16, 8, 6, 2, mesh=mesh, rngs=nnx.Rngs(0), **options)

    assert_same_state(layer, MoE(16, 8, 6, 2, rngs=nnx.Rngs(0), **options))
    shapes = jax.tree.map(shard_shape, vars(layer.experts))
    assert shapes == {"w13": (2, 2, 4, 16), "w2": (2, 16, 4), "b13": (2, 2, 4), "b2": (2, 16)}
    assert layer.router[...].sharding.is_equivalent_to(NamedSharding(mesh, P()), 2)


def test_drawing_never_holds_the_whole_on_one_device():
    sharding = NamedSharding(make_mesh(expert=2, tensor=4), P("expert", None, "tensor"))
    init, shape = nnx.initializers.lecun_normal(), (64, 64, 128)
    draw = jax.jit(lambda key: initializers.matrices(init, key, shape, "float32", sharding))
    memory = draw.lower(jax.random.key(0)).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4 * np.prod(shape) / 3


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4", "nemotron_h", "deepseek_v4_hash"])
def test_a_checkpoint_is_read_into_shards(name):
    mesh, number = make_mesh(data=2, expert=2, tensor=2), Checkpoint.named(name).layer
    whole, split = (
        MoE.from_pretrained(FIXTURES / name, layer=number, mesh=m) for m in (None, mesh)
    )

    assert_same_state(split, whole)
    count, hidden, inner = whole.w2.shape
    assert shard_shape(split.w2[...]) == (count // 2, hidden, inner // 2)


def test_each_experts_tensors_are_read_once_however_many_devices_hold_them(monkeypatch):
    names, view = [], Tensors.view
    monkeypatch.setattr(Tensors, "view", lambda *args: names.append(args[1]) or view(*args))
    MoE.from_pretrained(FIXTURES / "mixtral", layer=1, mesh=make_mesh(data=2, expert=4))
    assert len(names) == len(set(names)) == 3 * 12 + 1


@pytest.mark.parametrize("name", ["ct_fp8_static", "gpt_oss"])
def test_a_quantised_checkpoint_is_read_into_shards_and_runs(name):
    mesh, x = make_mesh(expert=3), normal(0, (6, 64))
    whole = MoE.from_pretrained(QUANTIZED / name, layer=0, backend="reference")
    split = MoE.from_pretrained(
        QUANTIZED / name, layer=0, backend="reference", mesh=mesh, dispatch="prefill"
    )

    assert_same_state(split, whole)
    assert shard_shape(split.experts.w2.data)[0] == 1
    assert_close(call(split, x)[0], call(whole, x)[0], EXACT)


def test_a_layer_on_a_mesh_is_quantised_in_place():
    layer = make_layer(shared_size=8)
    split = twin_on(make_mesh(expert=3), layer, shared_size=8).quantized("int8_channel")
    assert_same_state(split, layer.quantized("int8_channel"))
    assert shard_shape(split.experts.w2.data)[0] == 2


def test_settings_that_do_not_fit_the_mesh_are_named():
    with pytest.raises(ValueError, match="no use without a mesh"):
        abstract_layer(dispatch="prefill")
    with pytest.raises(ValueError, match="6 experts do not divide among 4 ranks"):
        abstract_layer(mesh=make_mesh(expert=4))
    with pytest.raises(ValueError, match="12 experts do not divide among 8 ranks"):
        MoE.from_pretrained(FIXTURES / "mixtral", layer=1, mesh=make_mesh(expert=8))
