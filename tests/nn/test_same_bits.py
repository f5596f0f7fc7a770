"""`MoE(batch_invariant=True)`: the same layer, whose values no sum of XLA's touches."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.mlir import ir
from jax.sharding import AxisType

from moe_jax import MoE
from moe_jax.parallel import Normal
from tests.big_layers import device_normal
from tests.cards import on_card
from tests.checkpoints.folders import FIXTURES
from tests.layers import assert_close, relative_error
from tests.nn.layers import AND_THE_REST, EVERYTHING, abstract_layer, call, make_layer
from tests.parallel.meshes import make_mesh
from tests.routing.oracle import normal

X, MASK = normal(4, 6, 16), normal(4, 6, seed=1) > -1
ALL = EVERYTHING | AND_THE_REST | {"latent_size": 8, "shared_size": 8, "weight_on_input": True}
INVARIANT = {"batch_invariant": True, "dtype": jnp.bfloat16}


def with_gradients(layer, x, **arguments):
    def loss(layer, x):
        y, aux = layer(x, return_aux=True, **arguments)
        return (y * x).sum(dtype=jnp.float32) + aux.balance_loss + aux.z_loss, (y, aux.routing)

    gradients, results = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
    return results, gradients


@pytest.mark.parametrize("kind", [None, AxisType.Explicit], ids=["one device", "fsdp"])
def test_on_a_cpu_it_is_the_same_layer(kind):
    options = ALL | {"latent_size": 10} if kind is None else EVERYTHING
    options = options | {"backend": "reference"}  # It is the quickest to compile.
    run, layer = jax.jit(with_gradients), make_layer(**options, batch_invariant=True)
    expected = run(make_layer(**options), X, mask=MASK)
    if kind is None:
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            actual = run(layer, X, mask=MASK)
    else:
        with jax.set_mesh(mesh := make_mesh(kind, data=2)):
            options = options | {"mesh": mesh, "axis": None, "fsdp_axis": "data"}
            layer.parallelism = abstract_layer(**options, batch_invariant=True).parallelism
            actual = run(layer, jax.device_put(X, jax.P("data")), mask=MASK)
    assert_close(actual, expected, 1e-5)


def test_traced_for_a_gpu_it_runs_on_arrays_that_are_on_the_cpu():
    x = jax.device_put(X, jax.devices("cpu")[0])
    with on_card("NVIDIA H100"):
        actual = call(make_layer(**INVARIANT), x)
    assert_close(actual, call(make_layer(dtype=jnp.bfloat16), x), 1e-2)


def live_operations(module):
    """Those that the results depend on. The rest serve only derivatives, and XLA drops them."""
    functions = {op.name.value: op for op in module.body if hasattr(op, "entry_block")}
    live, pending = set(), [functions["main"].operation]
    while pending:
        op = pending.pop()
        ends = [list(block)[-1] for region in op.regions for block in region]
        values = [value for user in (op, *ends) for value in user.operands]
        found = {it.owner.operation for it in values if not isinstance(it.owner, ir.Block)}
        if op.name == "func.call":
            found.add(functions[op.attributes["callee"].value].operation)
        pending += found - live
        live |= found
    return [op for op in live if len(op.results)]


@pytest.mark.parametrize("invariant", [True, False])
def test_xla_neither_multiplies_matrices_nor_sums_floats_for_the_output(invariant):
    def outputs(layer, x, ids):
        return with_gradients(layer, x, ids=ids)[0]

    layer = abstract_layer(**ALL | INVARIANT | {"batch_invariant": invariant})
    with on_card("NVIDIA H100"):
        traced = jax.jit(outputs).trace(layer, X[0, :1], np.int32([[0, 1]]))
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()

    on_floats = {
        op.name for op in live_operations(module) if re.search(r"f\d+>", str(op.results[0].type))
    }
    sums = {"stablehlo.dot_general", "stablehlo.reduce"}
    assert on_floats & sums == (set() if invariant else sums)
    assert ("moe_weigh" in str(module)) == invariant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity_factor": 2.0}, "capacity_factor=None"),
        ({"sparsemixer": 0.01}, "sparsemixer=None"),
        ({"top_k": 17}, "16 at most"),
        ({"mesh": "expert"}, "fsdp_axis alone"),
        ({"mesh": "tensor", "axis": None}, "fsdp_axis alone"),
        ({"mesh": "data", "axis": None, "dispatch": Normal(capacity=4)}, "dispatcher none"),
    ],
)
def test_settings_that_it_cannot_keep_are_refused(options, message):
    if "mesh" in options:
        options = options | {"mesh": make_mesh(**{options["mesh"]: 2})}
    with pytest.raises(ValueError, match=f"batch_invariant=True cannot be kept: .*{message}"):
        MoE(16, 8, 20, **{"top_k": 2} | options, **INVARIANT, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("NVIDIA A100", {}, "needs a Hopper GPU"),
        ("NVIDIA H100", {"backend": "xla"}, "the xla backend"),
        ("NVIDIA H100", {"dtype": jnp.float32}, "needs bfloat16 or float16"),
        ("NVIDIA H100", {"shared_size": 12}, "multiples of 8"),
        ("NVIDIA H100", {"activation": jax.scipy.special.digamma}, "epilogues lack"),
        ("NVIDIA H100", {"identity_experts": 1024}, "Keep to 1024 experts"),
    ],
)
def test_calls_that_would_leave_the_kernels_are_refused(kind, options, message):
    layer = abstract_layer(**INVARIANT | options)
    with on_card(kind), pytest.raises(ValueError, match=f"cannot be kept: .*{message}"):
        jax.eval_shape(call, layer, X)


def test_fp8_tensor_needs_static_scales():
    def run(**options):
        layer = abstract_layer(**INVARIANT)
        return nnx.eval_shape(lambda layer: layer.quantized("fp8_tensor", **options)(X), layer)

    assert run(input_scales=(0.1, 0.1)).shape == X.shape
    with pytest.raises(ValueError, match="scale from the whole batch"):
        run()


def test_a_loaded_layer_takes_the_option():
    assert MoE.from_pretrained(FIXTURES / "deepseek_v3", layer=3, **INVARIANT).batch_invariant
    with pytest.raises(ValueError, match="SparseMixer"):
        MoE.from_pretrained(FIXTURES / "phimoe", layer=3, **INVARIANT)


TOKENS, HIDDEN = 8192, 256
PICKED = (0, 1, 4097, TOKENS - 1, *range(100, TOKENS, 293))
ON_GPU = {
    "plain": {},
    "structures": ALL | {"latent_size": 128, "shared_size": 128, "logit_cap": 2.0},
}


def gpu_layer(name, **options):
    options = ON_GPU[name] | INVARIANT | options
    return nnx.eval_shape(lambda: MoE(HIDDEN, 128, 60, 4, **options, rngs=nnx.Rngs(0)))


def in_every_way(layer, x):
    """The picked tokens' results in a training step, and then decoded alone, and replayed alone."""

    def alone(token, ids=None):
        y, aux = layer(token[None], ids=ids, return_aux=True)
        return jax.tree.map(lambda array: array[0], (y, aux.routing))

    def twice(token):
        decoded = alone(token)
        return decoded, alone(token, decoded[1].ids[None])

    picked = np.array(PICKED)
    decoded, replayed = jax.lax.map(twice, x[picked])
    ids = jnp.full((TOKENS, layer.top_k), -1).at[picked[::2]].set(decoded[1].ids[::2])
    trained, gradients = with_gradients(layer, x, ids=ids)
    return jax.tree.map(lambda array: array[picked], trained), decoded, replayed, gradients


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_GPU)
def test_a_token_has_the_same_bits_decoded_replayed_and_trained(name):
    rng = np.random.default_rng(0)

    def draw(leaf):
        scale = leaf.shape[-1] ** -0.5 if leaf.ndim > 1 else 0.3
        return jnp.asarray(rng.normal(scale=scale, size=leaf.shape).astype(leaf.dtype))

    layer, x = jax.tree.map(draw, gpu_layer(name)), device_normal(0, (TOKENS, HIDDEN))
    trained, decoded, replayed, gradients = jax.device_get(jax.jit(in_every_way)(layer, x))

    def differing(results):
        return jax.tree.map(lambda a, b: float(np.mean(a != b)), results, decoded)

    shares = {"trained": differing(trained), "replayed": differing(replayed)}
    assert not any(jax.tree.leaves(shares)), shares
    router = gradients[0]["router"].get_value()
    assert np.isfinite(router).all() and router.any()

    layer.batch_invariant, layer.backend = False, "reference"
    y, aux = call(*jax.device_put((layer, x[np.array(PICKED)]), jax.devices("cpu")[0]))
    np.testing.assert_array_equal(decoded[1].ids, aux.routing.ids)
    assert relative_error(decoded[1].weights, aux.routing.weights) < 1e-5
    assert relative_error(decoded[0], y) < 1e-2
