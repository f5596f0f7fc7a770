"""What Flax, Orbax and Linen learn of the layer's split, and the copies that keep it."""

import functools

import flax.linen as linen
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from moe_jax import MoE, dequantize
from moe_jax.nn import restore
from moe_jax.parallel import Placement, sum_copies
from tests.checkpoints.folders import FIXTURES, QUANTIZED
from tests.layers import assert_close, normal
from tests.nn.layers import EVERYTHING, call, make_layer
from tests.nn.storage import save
from tests.parallel.meshes import (
    AUTO,
    CUBE,
    EXACT,
    EXPLICIT,
    FSDP,
    make_mesh,
    share_held,
)
from tests.parallel.test_flax import arrays_of, assert_same_state, training_step, twin_on

OPTIONS = EVERYTHING | {"backend": "reference"}
X = normal(0, (8, 16))

kinds = pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=["explicit", "auto"])


def cube(kind):
    return make_mesh(kind, **CUBE)


def wide_layer(mesh, scheme=None, rngs=None, **options):
    options = {"shared_size": 64, "use_selection_bias": True} | FSDP | options
    layer = MoE(128, 128, 4, 2, mesh=mesh, rngs=rngs or nnx.Rngs(0), **options)
    return layer if scheme is None else layer.quantized(scheme, group_size=32)


def routed_share(state):
    return share_held([state["w13"], state["w2"]])


@kinds
@pytest.mark.parametrize("scheme", [None, "int4_w4a16"])
def test_abstract_layers_are_split(kind, scheme):
    mesh = cube(kind)
    make = functools.partial(wide_layer, mesh, scheme)

    def make_stack():
        make_each = nnx.vmap(
            lambda key: make(nnx.Rngs(key)), transform_metadata={nnx.PARTITION_NAME: None}
        )
        return make_each(jax.random.split(jax.random.key(0), 3))

    assert routed_share(nnx.get_abstract_model(make, mesh)[1]) == 1 / 8
    assert routed_share(nnx.get_abstract_model(make_stack, mesh)[1]) == 1 / 8
    with jax.set_mesh(mesh):
        assert routed_share(nnx.state(nnx.eval_shape(make))) == 1 / 8


def test_a_quantised_layer_without_a_mesh_is_whole_on_the_current_one():
    mesh = cube(AUTO)
    make = functools.partial(wide_layer, None, "mxfp4", fsdp_axis=None)
    assert routed_share(nnx.get_abstract_model(make, mesh)[1]) == 1
    with jax.set_mesh(mesh):
        assert routed_share(nnx.state(nnx.eval_shape(make))) == 1


@kinds
@pytest.mark.parametrize("scheme", [None, "int4_w4a16"])
def test_linen_knows_the_split(kind, scheme):
    mesh, x = cube(kind), normal(0, (8, 128))
    model = nnx.bridge.ToLinen(lambda rngs: wide_layer(mesh, scheme, rngs, backend="reference"))

    with jax.set_mesh(mesh):
        boxed = jax.eval_shape(model.init, jax.random.key(0), x)
        assert jax.eval_shape(model.apply, linen.unbox(boxed), x).shape == x.shape

    shardings = linen.get_sharding(boxed, mesh)
    variables = jax.tree.map(lambda a, to: a.update(sharding=to), linen.unbox(boxed), shardings)
    assert routed_share(variables["quantized_weights" if scheme else "params"]) == 1 / 8


def test_axes_may_have_logical_names():
    mesh = make_mesh(AUTO, a=2, b=2, c=2)
    with nnx.logical_axis_rules([("exp", ("b", "a")), ("embed", "c"), ("mlp", None)]):
        names = {"axis": "exp", "fsdp_axis": "embed", "tensor_axis": "mlp"}
        layer = nnx.eval_shape(lambda: wide_layer(mesh, **names))

    assert ("exp", "embed", None) in layer.w2.get_metadata().values()
    specs = nnx.get_partition_spec(nnx.state(layer))
    assert specs["w2"].get_value() == P(("b", "a"), "c", None)


@kinds
def test_training_keeps_parameters_gradients_and_moments_split(kind):
    mesh, layer = cube(kind), make_layer(**OPTIONS)
    split, batch = twin_on(mesh, layer, **OPTIONS | FSDP), (X.reshape(4, 2, 16), X[:4, :2] > -1)

    results = training_step(split, *batch)
    optimizer = nnx.jit(lambda layer: nnx.Optimizer(layer, optax.adam(1), wrt=nnx.Param))(split)

    assert_close(results, training_step(layer, *batch), EXACT)
    for tree in (arrays_of(nnx.state(split)), results, arrays_of(nnx.state(optimizer))):
        assert (
            share_held([a for name, a in tree.items() if "'w13'" in name or "'w2'" in name])
            == 1 / 8
        )


def test_parameters_are_drawn_split_with_the_values_of_one_device():
    mesh, options = make_mesh(AUTO, a=2, fsdp=2, b=2), {"kernel_init": nnx.initializers.uniform(1)}
    layer = MoE(16, 8, 4, 2, mesh=mesh, axis=("b", "a"), rngs=nnx.Rngs(0), **options | FSDP)
    assert_same_state(layer, MoE(16, 8, 4, 2, rngs=nnx.Rngs(0), **options))
    assert routed_share(nnx.state(layer)) == 1 / 8


@pytest.mark.parametrize(("folder", "number"), [(FIXTURES / "mixtral", 1), (QUANTIZED / "gptq", 0)])
def test_a_checkpoint_is_read_split(folder, number):
    mesh = make_mesh(fsdp=8)
    with jax.set_mesh(mesh):
        split = MoE.from_pretrained(folder, layer=number, mesh=mesh, **FSDP)
    assert_same_state(split, MoE.from_pretrained(folder, layer=number))
    assert routed_share(nnx.state(split)) == 1 / 8


def test_a_quantised_layer_is_restored_split_on_another_mesh(tmp_path):
    layer = make_layer().quantized("int8_channel")
    save(tmp_path / "layer", nnx.state(layer))

    def make():
        return MoE(16, 8, 6, 2, mesh=mesh, rngs=nnx.Rngs(0), **FSDP).quantized("int8_channel")

    with jax.set_mesh(mesh := make_mesh(AUTO, fsdp=4, expert=2)):
        restored = restore(tmp_path / "layer", nnx.eval_shape(make))

    assert_same_state(restored, layer)
    assert share_held([restored.experts.w13.data, restored.experts.w2.data]) == 1 / 8


def test_a_stack_of_layers_is_quantised_in_place_and_compiles_once(caplog):
    mesh, layer = make_mesh(fsdp=4, expert=2), make_layer()
    split = twin_on(mesh, layer, **FSDP)
    stack = jax.tree.map(lambda array: jax.numpy.stack([array] * 2), split)

    small = nnx.vmap(lambda layer: layer.quantized("int8_channel"))(stack)
    alone = split.quantized("int8_channel")
    with jax.log_compiles():
        split.quantized("int8_channel")

    assert not caplog.records
    assert_same_state(jax.tree.map(lambda stack: stack[1], small), alone)
    assert share_held(small.experts.w2.data) == 1 / 8


@pytest.mark.parametrize("on_mesh", [False, True])
def test_dequantized_gives_parameters_again(on_mesh):
    layer = make_layer(**OPTIONS)
    if on_mesh:
        layer = twin_on(make_mesh(AUTO, fsdp=4, expert=2), layer, **OPTIONS | FSDP)
    small = layer.quantized("int8_w8a16")

    back = small.dequantized()

    assert jax.tree.structure(nnx.state(back)) == jax.tree.structure(nnx.state(layer))
    assert_close(back.experts, dequantize(small.experts), 0)
    assert_close(nnx.state(back), nnx.state(layer), 0.01)
    assert routed_share(nnx.state(back)) == routed_share(nnx.state(layer))


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_placement_moves_the_experts_and_changes_no_answer(on_mesh):
    mesh, placement = make_mesh(fsdp=4, expert=2), Placement.of([5, 0, 3, 0, 1, 2, 4, 3], 6)
    layer = plain = make_layer(**OPTIONS, identity_experts=1)
    if on_mesh:
        layer = twin_on(mesh, plain, **OPTIONS | FSDP, identity_experts=1)

    moved = layer.with_placement(Placement.initial(6, spare=2)).with_placement(placement)

    np.testing.assert_array_equal(moved.w2, np.asarray(plain.w2)[placement.physical_to_logical])
    assert_close(call(moved, X), call(plain, X), EXACT)
    assert_same_state(moved.with_placement(None), plain)
    assert layer.placement is None and routed_share(nnx.state(moved)) == (1 / 8 if on_mesh else 1)
    # Another placement of this size is the same program, and `sum_copies` takes the layer's own.
    other = moved.with_placement(Placement.initial(6, spare=2))
    assert jax.tree.structure(other) == jax.tree.structure(moved)
    assert_close(
        sum_copies(np.ones(8), moved.placement, mesh=mesh), np.float32([1, 2, 2, 2, 1, 1, 1, 2]), 0
    )


def test_a_placement_of_other_experts_is_refused():
    with pytest.raises(ValueError, match="placement is of 4 experts, but the layer has 6"):
        make_layer().with_placement(Placement.initial(4))
