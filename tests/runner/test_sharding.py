"""Tokens split over devices: the same results, and no gathering of tokens."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax import Routing, fused_moe, grouped_matmul
from tests.layers import assert_close, normal, on_gpu, random_layer
from tests.stand_in import STAND_IN

LAYER = random_layer((4, 6), 24, 16, 8, 3, bias=True)
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
PATHS = [("xla", True), ("xla", False), (STAND_IN, True), (STAND_IN, False)]


def make_mesh(*types):
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu")[:4])


def step(x, routing, experts, run=fused_moe, **options):
    def loss(x, weights, experts):
        y = run(x, Routing(routing.ids, weights), experts, **options)
        return jnp.sin(y.astype(jnp.float32)).sum(), y

    return jax.grad(loss, (0, 1, 2), has_aux=True)(x, routing.weights, experts)


@functools.cache
def expected():
    return jax.jit(functools.partial(step, backend="reference"))(*LAYER)


def gathered_shapes(compiled):
    results = re.findall(r"= (.*?) all-gather(?:-start)?\(", compiled.as_text())
    return {shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)}


@pytest.mark.parametrize(("backend", "fuse"), PATHS)
@pytest.mark.parametrize(
    ("types", "fsdp"),
    [
        ((EXPLICIT,) * 2, False),
        ((EXPLICIT,) * 2, True),
        ((AUTO,) * 2, True),
        ((EXPLICIT, AUTO), False),
    ],
    ids=["explicit", "explicit-fsdp", "auto-fsdp", "mixed"],
)
def test_sharded_tokens_stay_where_they_are(backend, fuse, types, fsdp):
    mesh = make_mesh(*types)
    x, routing = jax.device_put(LAYER[:2], NamedSharding(mesh, P("data")))
    experts = jax.device_put(LAYER.experts, NamedSharding(mesh, P("data") if fsdp else P()))
    spec = P("data") if types == (AUTO, AUTO) else None
    run = jax.jit(functools.partial(step, backend=backend, fuse=fuse, token_spec=spec))

    with jax.set_mesh(mesh):
        compiled = run.lower(x, routing, experts).compile()
        grads, y = compiled(x, routing, experts)

    assert_close((grads, y), expected(), 1e-5)
    assert y.sharding.spec[0] in ("data", ("data", "model"))
    assert all(shape.startswith("8,") for shape in gathered_shapes(compiled))
    assert bool(gathered_shapes(compiled)) == fsdp


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
@pytest.mark.parametrize(
    "spec", [P(("data", "model")), P("data", "model"), P("data", None, "model")], ids=str
)
def test_the_mesh_is_found_from_the_arrays_alone(kind, spec):
    mesh = make_mesh(kind, kind)
    x = jax.device_put(LAYER.x, NamedSharding(mesh, spec))
    assert_close(fused_moe(x, *LAYER[1:], backend=STAND_IN), expected()[1], 1e-5)


def test_token_counts_that_an_automatic_mesh_does_not_divide():
    layer = random_layer(7)
    with jax.set_mesh(make_mesh(AUTO, AUTO)):
        got = fused_moe(*layer, backend=STAND_IN)
    assert_close(got, fused_moe(*layer, backend="reference"), 1e-5)


@pytest.mark.parametrize(("backend", "fuse"), [*PATHS, ("reference", True)])
@pytest.mark.parametrize(
    ("check_vma", "axes"),
    [(True, ("data", "model")), (False, ("data", "model")), (True, ("data",))],
    ids=str,
)
def test_inside_a_callers_shard_map(backend, fuse, check_vma, axes):
    mesh = make_mesh(AUTO, AUTO)
    run = jax.shard_map(
        functools.partial(fused_moe, backend=backend, fuse=fuse),
        in_specs=(P("data"), P("data"), P()),
        out_specs=P("data"),
        axis_names=set(axes),
        check_vma=check_vma,
    )
    with jax.set_mesh(mesh):
        got = jax.jit(functools.partial(step, run=run))(*LAYER)
    assert_close(got, expected(), 1e-5)


@pytest.mark.parametrize("backend", ["xla", STAND_IN])
def test_grouped_matmul_on_an_explicit_mesh(backend):
    lhs, rhs, sizes = normal(0, (12, 8)), normal(1, (3, 8, 16)), jnp.array([5, 0, 6])
    wanted = jax.lax.ragged_dot(lhs, rhs, sizes, "highest")
    mesh = make_mesh(EXPLICIT, EXPLICIT)
    with jax.set_mesh(mesh):
        split = jax.device_put(lhs, P("data"))
        got = grouped_matmul(split, rhs, [5, 0, 6], out_sharding=P(None, "model"), backend=backend)
    assert_close(got, wanted, 1e-6)
    assert got.sharding.spec == P(None, "model")


@pytest.mark.parametrize("kind", [on_gpu(EXPLICIT), on_gpu(AUTO)])
def test_mosaic_on_a_mesh_and_in_a_callers_shard_map(kind):
    layer = random_layer((4, 6), dtype="bfloat16", bias=True)
    mesh = jax.make_mesh((1,), ("data",), (kind,), devices=jax.devices()[:1])
    mapped = jax.shard_map(fused_moe, in_specs=(P("data"), P("data"), P()), out_specs=P("data"))
    wanted = jax.jit(functools.partial(step, backend="mosaic"))(*layer)
    with jax.set_mesh(mesh):
        placed = *jax.device_put(layer[:2], P("data")), jax.device_put(layer.experts, P())
        for run in (fused_moe, mapped):
            assert_close(jax.jit(functools.partial(step, run=run))(*placed), wanted, 1e-3)
