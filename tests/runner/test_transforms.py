"""`fused_moe` under JAX's transforms, on plain XLA and on opaque kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Routing, fused_moe
from tests.layers import TOLERANCE, assert_close, in_float32, normal, on_gpu, random_layer
from tests.stand_in import STAND_IN

OPAQUE = [(STAND_IN, "float32"), on_gpu("mosaic", "bfloat16")]
opaque_backends = pytest.mark.parametrize(("backend", "dtype"), OPAQUE)
all_backends = pytest.mark.parametrize(("backend", "dtype"), [("xla", "float32"), *OPAQUE])
both_paths = pytest.mark.parametrize("fuse", [True, False])


def loss(x, routing, experts, **options):
    return jnp.sin(fused_moe(x, routing, experts, **options).astype(jnp.float32)).sum()


def stack(trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def three_experts(experts):
    return stack([jax.tree.map(lambda w, n=n: np.roll(w, n, axis=0), experts) for n in range(3)])


@all_backends
@both_paths
@pytest.mark.parametrize(
    "axes", [(0, 0, None), (0, None, None), (0, 0, 0), (None, None, 0)], ids=str
)
def test_vmap_and_vmap_of_grad_equal_a_loop(backend, dtype, fuse, axes):
    x, routing, experts = random_layer((3, 7), dtype=dtype)
    batched = (x, routing, three_experts(experts))

    def example(index):
        pick = lambda tree, axis: jax.tree.map(lambda a: a[index if axis == 0 else 0], tree)  # noqa: E731
        return [pick(tree, axis) for tree, axis in zip(batched, axes, strict=True)]

    def both(backend, *inputs):
        options = {"backend": backend, "fuse": fuse}
        return fused_moe(*inputs, **options), jax.grad(loss, (0, 2))(*inputs, **options)

    inputs = [
        whole if axis == 0 else one
        for whole, one, axis in zip(batched, example(0), axes, strict=True)
    ]
    got = jax.jit(jax.vmap(functools.partial(both, backend), axes))(*inputs)

    reference = jax.jit(functools.partial(both, "reference"))
    assert_close(
        got, stack([reference(*in_float32(example(i))) for i in range(3)]), TOLERANCE[dtype]
    )


@all_backends
def test_grad_of_nested_vmaps_sums_over_the_examples(backend, dtype):
    layer = random_layer((2, 3, 4), dtype=dtype)
    mapped = jax.vmap(
        jax.vmap(functools.partial(loss, backend=backend), (0, 0, None)), (0, 0, None)
    )

    got = jax.jit(jax.value_and_grad(lambda *inputs: mapped(*inputs).sum(), (0, 2)))(*layer)

    assert_close(
        got[1], jax.grad(loss, (0, 2))(*in_float32(layer), backend="reference"), TOLERANCE[dtype]
    )


@all_backends
@pytest.mark.parametrize("names", [(), ("moe_hidden", "moe_plan")], ids=["recompute", "save"])
def test_scan_over_checkpointed_layers(backend, dtype, names):
    x, routing, experts = random_layer(dtype=dtype)
    policy = jax.checkpoint_policies.save_only_these_names(*names)

    def model(x, stacked, backend):
        @functools.partial(jax.checkpoint, policy=policy)
        def block(x, experts):
            return x + fused_moe(x, routing, experts, backend=backend) / 4, None

        return (jax.lax.scan(block, x, stacked)[0].astype(jnp.float32) * normal(8, x.shape)).sum()

    grad = jax.jit(jax.grad(model, (0, 1)), static_argnums=2)
    inputs = x, three_experts(experts)
    assert_close(grad(*inputs, backend), grad(*in_float32(inputs), "reference"), TOLERANCE[dtype])


@opaque_backends
def test_a_remat_policy_chooses_what_is_saved(backend, dtype):
    x, routing, experts = random_layer(dtype=dtype)

    def saved_shapes(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        run = jax.checkpoint(functools.partial(fused_moe, backend=backend), policy=policy)
        pull_back = jax.eval_shape(
            lambda x, w: jax.vjp(lambda x, w: run(x, routing, w), x, w)[1], x, experts
        )
        return {leaf.shape for leaf in jax.tree.leaves(pull_back)}

    assert (2, 57, 16) in saved_shapes("moe_hidden")
    assert (2, 57, 16) not in saved_shapes("moe_plan")
    assert (57,) in saved_shapes("moe_plan") - saved_shapes()


@all_backends
def test_donation_and_eval_shape(backend, dtype):
    x, routing, experts = random_layer(dtype=dtype)
    run = functools.partial(fused_moe, backend=backend)
    donated = jnp.array(x)

    y = jax.jit(run, donate_argnums=0)(donated, routing, experts)

    assert donated.is_deleted()
    assert_close(y, run(x, routing, experts), 0)
    assert jax.eval_shape(functools.partial(run, combine=False), x, routing, experts).shape == (
        19,
        3,
        24,
    )


@all_backends
def test_new_routing_never_recompiles(backend, dtype):
    x, routing, experts = random_layer(dtype=dtype)
    fused_moe(x, routing, experts, backend=backend)
    with jax.no_tracing():
        for seed in range(10):
            ids = np.random.default_rng(seed).integers(-1, 6, routing.ids.shape, np.int32)
            fused_moe(x, Routing(ids, routing.weights), experts, backend=backend)


def test_xla_has_forward_mode_and_second_derivatives():
    x, routing, experts = random_layer(bias=True)

    def derivatives(backend):
        f = lambda x, experts: loss(x, routing, experts, backend=backend)  # noqa: E731
        grad = jax.grad(f, (0, 1))
        curvature = jax.grad(lambda *inputs: (grad(*inputs)[1].w13 ** 2).sum(), (0, 1))
        inputs = (x, experts)
        return jax.jvp(f, inputs, inputs), jax.jvp(grad, inputs, inputs), curvature(*inputs)

    run = jax.jit(derivatives, static_argnums=0)
    assert_close(run("xla"), run("reference"), 1e-4)


@opaque_backends
@both_paths
def test_kernels_refuse_those_and_name_the_way_out(backend, dtype, fuse):
    x, routing, experts = random_layer(dtype=dtype)
    f = lambda x: loss(x, routing, experts, backend=backend, fuse=fuse)  # noqa: E731

    with pytest.raises(NotImplementedError, match=r"no forward-mode.*backend='xla'"):
        jax.jvp(f, (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"no second derivatives.*backend='xla'"):
        jax.grad(lambda x: jax.grad(f)(x).sum())(x)
    with pytest.raises(NotImplementedError, match="backend='xla'"):
        jax.hessian(f)(x)
