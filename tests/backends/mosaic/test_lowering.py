"""Every kernel lowers for sm_90 with no GPU, which checks layouts and shared memory."""

import functools
import math
import re

import jax
import pytest
from jax.sharding import PartitionSpec as P

from moe_jax import Routing, Tiling, fused_moe, grouped_matmul, quantize
from tests.big_layers import QWEN, abstract_layer
from tests.layers import ACTIVATIONS, OWN_FUNCTIONS, Layer, summed_gradients


def program_of(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def kernels_of(function, *arguments):
    return sorted(re.findall(r"moe_([a-z_]+)_mosaic_gpu", program_of(function, *arguments)))


def size(tree):
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def forward(layer, **options):
    return fused_moe(*layer, backend="mosaic", **options)


def training(layer, **options):
    def run(x, weights, experts):
        return forward((x, Routing(layer.routing.ids, weights), experts), **options)

    y, pull_back = jax.vjp(run, layer.x, layer.routing.weights, layer.experts)
    return y, pull_back(y)


@pytest.mark.parametrize("tokens", [1, 128, 300, 700, 1024, 1400, 8192])
def test_every_height_forward_and_backward(tokens):
    layer = abstract_layer(tokens, *QWEN, bias=tokens < 1000)
    found = kernels_of(functools.partial(training, weight_on_input=tokens != 8192), layer)
    assert set(found) - {"histogram"} == {
        "sort",
        "gemm_act",
        "gemm",
        "combine",
        "dgrad_act",
        "wgrad",
    }


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_and_its_derivative(name):
    activation = ACTIVATIONS[name]
    layer = abstract_layer(2, 72, 40, 4096, 3, dtype="float16", parts=1 + activation.gated)
    assert "dgrad_act" in kernels_of(functools.partial(training, activation=activation), layer)


@pytest.mark.parametrize("tokens", [1, 128, 300, 8192])
@pytest.mark.parametrize(
    ("scheme", "settings", "kernels"),
    [
        ("int8_channel", {}, ["gemm", "quantize_rows", "quantize_rows", "gemm_act"]),
        ("fp8_block", {}, ["gemm_blockwise", "quantize_rows", "gemm_act_blockwise"]),
        ("int8_block", {}, ["gemm_blockwise", "quantize_rows", "gemm_act_blockwise"]),
        ("int8_w8a16", {"group_size": 32, "zero_points": True}, ["gemm", "gemm_act"]),
        ("mxfp4", {}, ["gemm", "gemm_act"]),
        ("mxfp4_w4a8", {}, ["gemm", "quantize_rows", "quantize_rows", "gemm_act"]),
    ],
    ids=["int8_channel", "fp8_block", "int8_block", "int8_w8a16", "mxfp4", "mxfp4_w4a8"],
)
def test_quantised_formats(scheme, settings, kernels, tokens):
    x, routing, experts = abstract_layer(tokens, 2880, 2880, 128, 8, bias=True)
    experts = jax.eval_shape(functools.partial(quantize, scheme=scheme, **settings), experts)
    is_large, is_8_bit = tokens == 8192, "quantize_rows" in kernels
    kernels = [*kernels, "combine"] + ["sort"] * (tokens > 1) + ["histogram"] * is_large
    if tokens == 1 and is_8_bit:  # `gemm_act` quantises the token itself.
        kernels.remove("quantize_rows")
    kernels += ["scatter_rows"] * (is_large and is_8_bit)
    assert kernels_of(forward, (x, routing, experts)) == sorted(kernels)


@pytest.mark.parametrize(
    ("scheme", "tiling", "message"),
    [
        (None, Tiling(rows=48), "48 rows"),
        ("fp8_block", Tiling(rows=192), "192 rows"),
        (None, Tiling(up_features=64), "64 features"),
        ("fp8_block", Tiling(up_features=128), "128 features"),
        (None, Tiling(down_features=512), "512 features"),
    ],
)
def test_tiles_that_the_kernels_cannot_have_are_refused(scheme, tiling, message):
    x, routing, experts = abstract_layer(8, *QWEN)
    if scheme:
        experts = jax.eval_shape(functools.partial(quantize, scheme=scheme), experts)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(forward, tiles=tiling), (x, routing, experts))


def test_grouped_matmul_and_its_gradients():
    def step(lhs, rhs, sizes):
        product = functools.partial(grouped_matmul, group_sizes=sizes, backend="mosaic")
        out, pull_back = jax.vjp(product, lhs, rhs)
        return pull_back(out)

    shapes = ((100, 72), "bfloat16"), ((3, 72, 40), "bfloat16"), ((3,), "int32")
    found = kernels_of(step, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert found == ["gemm", "gemm", "wgrad"]


def test_frozen_experts_cost_no_weight_gradients():
    def dx(layer):
        return jax.grad(lambda x: forward(layer._replace(x=x)).astype("float32").sum())(layer.x)

    assert "wgrad" not in kernels_of(dx, abstract_layer(4, *QWEN))


def test_like_layers_share_their_kernels():
    def model(layer):
        for _ in range(48):
            layer = layer._replace(x=forward(layer))
        return layer.x

    assert kernels_of(model, abstract_layer(4, *QWEN)) == ["combine", "gemm", "gemm_act", "sort"]


@pytest.mark.parametrize(
    "sizes", [(2, *QWEN), (2048, 128, 4096, 2, 2)], ids=["one token each", "presorted"]
)
def test_training_with_tokens_split_over_a_mesh(sizes):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])

    def placed(tree, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree
        )

    layer = abstract_layer(*sizes)
    with jax.set_mesh(mesh):
        assert "wgrad" in kernels_of(
            training, Layer(*placed(layer[:2], P("data")), placed(layer[2], P()))
        )


@pytest.mark.parametrize("tokens", [1, 2])
def test_small_quantised_batches_with_experts_of_their_own(tokens):
    x, routing, experts = abstract_layer(tokens, 264, 136, 4, 2)
    stacks = jax.eval_shape(
        lambda experts: jax.vmap(lambda _: quantize(experts, "fp8_block"), axis_size=3)(None),
        experts,
    )

    def each(x, routing, stacks):
        return jax.vmap(lambda experts: forward((x, routing, experts)))(stacks)

    found = kernels_of(each, x, routing, stacks)

    assert "gemm_act_blockwise" in found
    assert ("quantize_rows" in found) == (tokens > 1)


@pytest.mark.parametrize(
    "shape",
    [(4096, 14336, 8, 2), QWEN, (7168, 2048, 32, 8), (2048, 1024, 64, 8), (2880, 2880, 32, 4)],
    ids=str,
)
def test_the_backward_pass_keeps_little_more_than_x_and_h(shape):
    tokens, (hidden, inner, _, k) = 8192, shape
    layer = abstract_layer(tokens, *shape)

    saved = jax.eval_shape(lambda layer: jax.vjp(forward, layer)[1], layer)

    needed = 2 * tokens * hidden + 4 * tokens * k * inner
    assert needed <= size(saved) - size(layer.experts) <= 1.01 * needed


@pytest.mark.parametrize(
    ("tokens", "scheme", "fuse"),
    [
        (1, None, True),
        (40, None, False),
        (1, "int8_block", True),
        (40, "fp8_tensor", True),
        (40, "int4_w4a16", True),
    ],
)
def test_the_kernels_lower_under_strict_promotion(tokens, scheme, fuse):
    layer = abstract_layer(tokens, 136, 72, 4, 2, bias=True)
    if scheme:
        layer = layer._replace(experts=jax.eval_shape(lambda e: quantize(e, scheme), layer.experts))
    run = functools.partial(forward if scheme else training, fuse=fuse, weight_on_input=tokens > 1)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert kernels_of(run, layer)


@pytest.mark.parametrize(
    ("form", "tokens", "masters"),
    [
        ("pair", 8192, True),
        ("in_out", 8192, True),
        ("in_out pair", 16, False),
        ("in_out", 1, False),
    ],
)
def test_a_trainers_weights_are_never_moved(form, tokens, masters):
    layer = abstract_layer(tokens, *QWEN, form=form, masters=masters)
    program = program_of(training, layer)
    moves = re.findall(
        r"stablehlo\.(transpose|concatenate|slice|convert) .*-> tensor<128x[\dx]{8,}(\w+)>", program
    )
    assert set(moves) == ({("convert", "bf16")} if masters else set())


def test_sums_in_refs_reach_the_kernel_also_within_a_map():
    layer = abstract_layer(64, 136, 72, 4, 2, form="in_out pair", masters=True)
    step = functools.partial(summed_gradients, count=2, activation="silu", backend="mosaic")
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])

    def on_each_device(layer):
        layer = layer._replace(experts=jax.lax.pcast(layer.experts, "data", to="varying"))
        return jax.lax.psum(step(layer), "data")

    specs = (Layer(P("data"), P("data"), P()),)
    on_mesh = jax.shard_map(on_each_device, mesh=mesh, in_specs=specs, out_specs=P())
    for function in (
        step,
        lambda layer: on_mesh(
            jax.reshard(layer, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs[0]))
        ),
    ):
        calls = [line for line in program_of(function, layer).splitlines() if "moe_wgrad" in line]
        assert [line.count("output_operand_alias<") for line in calls] == [2, 1]


def test_every_operation_of_a_formula_lowers_with_its_slope():
    def everything(h):
        return sum(function(h) for function in OWN_FUNCTIONS.values())

    layer = abstract_layer(2, 72, 40, 4, 2)
    assert "dgrad_act" in kernels_of(functools.partial(training, activation=everything), layer)


def test_no_kernel_lets_the_next_one_start_early():
    program = str(jax.make_jaxpr(training)(abstract_layer(4, 72, 40, 4, 2)))
    assert "griddepcontrol_wait" in program
    assert "launch_dependents" not in program


def test_packed_weights_are_fenced_before_their_stage_is_freed(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from moe_jax.backends.mosaic.primitives import ptx
    from moe_jax.backends.mosaic.sm90.mainloops import packed

    events = []

    def note(module, name, letter):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, **k: events.append(letter) or function(*a, **k)
        )

    note(packed, "unpack_slab", "r"), note(ptx, "fence_proxies", "f")
    note(plgpu, "barrier_arrive", "a")
    x, routing, experts = abstract_layer(3, 72, 48, 5, 2)
    jax.eval_shape(lambda x, r, e: forward((x, r, quantize(e, "int4_w4a16"))), x, routing, experts)

    # In each GEMM, a step frees the stage before and reads its own, and the last is freed after.
    assert len(re.findall("far+fa", "".join(events))) == 2


def test_the_kernels_lower_with_64_bit_types_enabled():
    with jax.enable_x64(True):
        assert "wgrad" in kernels_of(training, abstract_layer(1, 72, 40, 8, 2, bias=True))
        assert "scatter_rows" in kernels_of(forward, abstract_layer(512, 72, 4096, 2, 2))
