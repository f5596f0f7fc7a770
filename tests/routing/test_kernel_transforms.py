"""`route` around a backend's router, which JAX can neither differentiate nor partition."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax import Backend, Routing, register_backend, route
from moe_jax.routing.scores import scores, weigh
from tests.routing.oracle import normal

BACKEND = "with_router"
LOGITS, MASK, BIAS = normal(8, 6, 12), normal(8, 6, seed=2) > -1, 0.2 * normal(12, seed=1)


class TopKRouter:
    """Its `lax.top_k` shows in a program, and gathers the tokens as a kernel would."""

    def takes(self, num_experts, selection):
        return selection.num_groups == 1

    def __call__(self, logits, bias, selection, score, renormalize, scale):
        assert logits.ndim == 2 and logits.size
        logits = logits.astype(jnp.float32)
        merit = logits if bias is None else scores(logits, score) + bias
        ids = jax.lax.top_k(merit, selection.top_k)[1]
        weights = scale * weigh(logits, ids, score, renormalize=renormalize)
        return jax.lax.stop_gradient(Routing(ids, weights))


register_backend(Backend(BACKEND, matmul=None, router=TopKRouter()))


def routed(backend, logits, mask=None, bias=BIAS, scale=2.5):
    return route(logits, 3, score="sigmoid", bias=bias, scale=scale, mask=mask, backend=backend)


def loss(backend, *arguments):
    return (routed(backend, *arguments).weights ** 2).sum()


def training(backend, logits, mask):
    return jax.grad(loss, 1)(backend, logits, mask), routed(backend, logits, mask)


def assert_same(actual, expected):
    def compare(ours, theirs):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)

    jax.tree.map(compare, actual, expected)


def compiled(function, backend, arguments, **settings):
    lowered = jax.jit(functools.partial(function, backend), **settings).lower(*arguments)
    return lowered.compile({"xla_backend_optimization_level": 0}), "top_k" in lowered.as_text()


def by_xla(function, *arguments):
    return compiled(function, "xla", arguments)[0](*arguments)


@functools.cache
def trained_by_xla():
    return jax.device_get(by_xla(training, LOGITS, MASK))


def check(function, *arguments, expected=None, uses_router=True, **settings):
    """`function(backend, *arguments)` gives what it does with XLA. Returns the program's text."""
    program, has_router = compiled(function, BACKEND, arguments, **settings)
    assert has_router == uses_router
    assert_same(program(*arguments), expected or by_xla(function, *arguments))
    return program.as_text()


def test_padding_and_its_nans_with_and_without_gradients():
    check(training, np.where(MASK[..., None], LOGITS, np.nan), MASK, expected=trained_by_xla())


@pytest.mark.parametrize("leading", [(), (2, 0)])
def test_no_token_axis_or_no_tokens(leading):
    check(routed, normal(*leading, 12), uses_router=not leading)


def test_forward_mode_and_second_derivatives():
    check(lambda backend, z: jax.hessian(loss, 1)(backend, z), LOGITS[0, 0])


def test_a_traced_scale_and_bias_have_their_gradients():
    check(lambda backend, *rest: jax.grad(loss, (3, 4))(backend, *rest), LOGITS, None, BIAS, 2.5)


def test_64_bit_types():
    expected = trained_by_xla()[1]
    with jax.enable_x64(True):
        check(routed, LOGITS.astype(np.float64), MASK, expected=expected)


def test_nested_vmaps_make_one_call():
    def mapped(backend, *arguments):
        return jax.vmap(jax.vmap(functools.partial(training, backend)), 1, 1)(*arguments)

    assert " while(" not in check(mapped, LOGITS, MASK, expected=trained_by_xla())


def test_vmap_over_the_bias():
    def mapped(backend, biases):
        return jax.vmap(lambda bias: routed(backend, LOGITS, None, bias))(biases)

    check(mapped, normal(2, 12), uses_router=False)


def test_without_jit():
    with jax.disable_jit():
        routing = route(LOGITS[0, 0], 1, renormalize=False, backend=BACKEND)
    assert routing.ids == LOGITS[0, 0].argmax()


def test_saved_ids_keep_their_weights_even_if_recomputed_logits_differ():
    def gradient(backend, logits):
        calls = itertools.count()

        def jittered(z):
            noise = jax.pure_callback(
                lambda _: normal(*z.shape, seed=next(calls)),
                jax.typeof(z),
                jax.lax.stop_gradient(z),
            )
            return loss(backend, z + noise)

        policy = jax.checkpoint_policies.save_only_these_names("moe_ids")
        return jax.grad(jax.checkpoint(jittered, policy=policy))(logits)

    with jax.default_device(jax.devices("cpu")[0]):
        check(gradient, LOGITS)


def vmapped(backend, *arguments):
    return jax.vmap(functools.partial(training, backend))(*arguments)


def mapped_over(*axes):
    def mapped(backend, logits, mask):
        step, spec = functools.partial(training, backend), P(*axes)
        settings = {"mesh": jax.typeof(logits).sharding.mesh, "axis_names": set(axes)}
        return jax.shard_map(step, in_specs=spec, out_specs=spec, **settings)(logits, mask)

    return mapped


def token_sharding(kind):
    devices = jax.devices("cpu")[:4]
    mesh = jax.make_mesh((2, 2), ("batch", "sequence"), axis_types=(kind, kind), devices=devices)
    return NamedSharding(mesh, P("batch", "sequence"))


@pytest.mark.parametrize(
    ("kind", "function", "uses_router"),
    [
        (AxisType.Explicit, training, True),
        (AxisType.Explicit, vmapped, True),
        (AxisType.Auto, training, False),
        (AxisType.Auto, mapped_over("batch", "sequence"), True),
        (AxisType.Auto, mapped_over("batch"), False),
    ],
    ids=["explicit", "explicit vmap", "automatic", "manual", "partly manual"],
)
def test_sharded_tokens_stay_where_they_are(kind, function, uses_router):
    arguments = jax.device_put((LOGITS, MASK), token_sharding(kind))
    program = check(function, *arguments, expected=trained_by_xla(), uses_router=uses_router)
    assert not re.search("all-gather|all-to-all", program)


def test_tokens_that_only_jit_splits_stay_where_they_are():
    settings = {"in_shardings": token_sharding(AxisType.Auto), "uses_router": False}
    program = check(routed, LOGITS, MASK, expected=trained_by_xla()[1], **settings)
    assert not re.search("all-gather|all-to-all", program)
