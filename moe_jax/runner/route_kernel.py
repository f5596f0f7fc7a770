"""Routing with a backend's kernel, under JAX's transforms. XLA stands in where it cannot run."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import Router
from moe_jax.compat import device_count, varying_axes
from moe_jax.device import device_of
from moe_jax.routing.inputs import Mask, checked_logits, without_padding
from moe_jax.routing.record import Routing
from moe_jax.routing.scores import Score, weigh
from moe_jax.routing.selection import Selection, choose
from moe_jax.runner.kernel_call import call_kernels
from moe_jax.runner.registry import backend_named, candidates, is_for_gpus
from moe_jax.runner.sharding import over_tokens
from moe_jax.runner.varying import vary_alike, vary_over


@dataclasses.dataclass(frozen=True)
class Call:
    """The static settings of a call that a backend's router takes."""

    router: Router
    needs_cuda: bool
    selection: Selection
    score: Score
    renormalize: bool
    scale: float

    def weigh(self, logits: Float[Array, "... E"], ids: Int[Array, "... k"]) -> Array:
        return self.scale * weigh(logits, ids, self.score, renormalize=self.renormalize)

    def by_xla(
        self, logits: Float[Array, "... E"], bias: Array | None = None, ids: Array | None = None
    ) -> list[Array]:
        logits = checked_logits(logits, None)
        ids = choose(logits, self.selection, self.score, bias) if ids is None else ids
        return [ids, self.weigh(logits, ids)]

    def by_kernel(self, logits: Float[Array, "... E"], bias: Array | None = None) -> list[Array]:
        return list(over_tokens(lambda own, bias: self.launch(own[0], bias), (logits,), bias, None))

    def launch(
        self, logits: Float[Array, "... E"], bias: Array | None, ids: Array | None = None
    ) -> Any:
        """On one device's tokens. Only the `mosaic` backend's router takes `ids`."""
        *leading, experts = logits.shape
        rows = logits.reshape(-1, experts)
        given: Any = {} if ids is None else {"ids": ids.reshape(len(rows), -1)}
        rule = self.selection, self.score, self.renormalize, self.scale
        routing = self.router(rows, bias, *rule, **given)
        slots = routing.ids, routing.weights
        return [vary_over(a.reshape(*leading, -1), varying_axes(rows)) for a in slots]


def find_router(backend: str, logits: Array, selection: Selection) -> tuple[Router, bool] | None:
    """The backend's router if it takes the call, and whether it runs only on a GPU."""
    for name in candidates(backend, device_of(logits)):
        router = backend_named(name).router
        if router is not None and router.takes(logits.shape[-1], selection):
            return router, is_for_gpus(name)
    return None


def route_by_kernel(
    call: Call, given: Array, logits: Float[Array, "... E"], bias: Array | None, mask: Mask
) -> Routing:
    """`given` are the caller's logits, and `logits` the same after `checked_logits`."""
    ids, weights = _run(call, *jax.lax.stop_gradient((given, bias)))
    ids = checkpoint_name(without_padding(ids, mask, fill=-1), "moe_ids")
    return Routing(ids, _with_derivative(call, without_padding(weights, mask), logits, ids))


@functools.partial(jax.jit, static_argnums=(0, 4))
def route_by_kernel_alone(
    call: Call,
    logits: Float[Array, "... E"],
    bias: Array | None,
    ids: Int[Array, "... k"] | None,
    token_spec: jax.P | None,
) -> Routing:
    """The kernel's own result, with no derivative. XLA stands in on a CPU, but on no mesh."""

    def local(per_token: tuple[Array, Array | None], bias: Array | None) -> Any:
        return call_kernels(True, call.launch, call.by_xla, per_token[0], bias, per_token[1])

    return Routing(*over_tokens(local, *jax.lax.stop_gradient(((logits, ids), bias)), token_spec))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(
    call: Call, weights: Float[Array, "... k"], logits: Float[Array, "... E"], ids: Array
) -> Float[Array, "... k"]:
    return weights


@_with_derivative.defjvp
def _weigh_again(call: Call, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The weights are XLA's too: they then belong to the ids even if a checkpoint saved only those.
    _, logits, ids = primals
    return jax.jvp(lambda logits: call.weigh(logits, ids), (logits,), (tangents[1],))


@functools.partial(jax.jit, static_argnums=0)
def _run(call: Call, logits: Float[Array, "... E"], bias: Array | None) -> list[Array]:
    return _route_p.bind(*vary_alike([logits] if bias is None else [logits, bias]), call=call)


def _result_types(logits: Any, *_: Any, call: Call) -> list[Any]:
    shape = (*logits.shape[:-1], call.selection.top_k)
    sharding = logits.sharding.update(spec=jax.P(*logits.sharding.spec[:-1], None))
    return [
        logits.update(shape=shape, dtype=jnp.dtype(dtype), sharding=sharding, weak_type=False)
        for dtype in (jnp.int32, jnp.float32)
    ]


def _batch(arrays: Any, axes: Any, *, call: Call) -> tuple[list[Array], list[int]]:
    """Examples that share a bias are just more tokens."""
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(call.by_xla, tuple(axes))(*arrays), [0, 0]
    return _route_p.bind(jnp.moveaxis(arrays[0], axes[0], 0), *arrays[1:], call=call), [0, 0]


def _lower(context: Any, *arrays: Any, call: Call, on_cuda: bool) -> Any:
    devices = device_count(context)
    fits = (on_cuda or not call.needs_cuda) and _can_place(context.avals_in[0], devices)
    return mlir.lower_fun(call.by_kernel if fits else call.by_xla)(context, *arrays)


def _can_place(logits: Any, devices: int) -> bool:
    """Whether it is known which tokens each device has. XLA would gather them all for a kernel."""
    current = jax.sharding.get_abstract_mesh()
    mesh = logits.sharding.mesh if current.empty else current
    if not all(isinstance(size, int) and size > 0 for size in logits.shape):
        return False
    if mesh.empty:
        return devices == 1
    if mesh.manual_axes:
        return mesh.are_all_axes_manual
    return logits.sharding.spec[-1] is None and all(mesh.shape[a] == 1 for a in mesh.auto_axes)


# The choice between kernel and XLA waits for lowering. Only then is the platform certain, and the
# number of devices: arrays that `jit` splits by its `in_shardings` show no mesh while tracing.
_route_p = Primitive("moe_jax_route")
_route_p.multiple_results = True
_route_p.def_abstract_eval(_result_types)
_route_p.def_impl(lambda *arrays, call: call.by_xla(*arrays))
batching.primitive_batchers[_route_p] = _batch
mlir.register_lowering(_route_p, functools.partial(_lower, on_cuda=False))
mlir.register_lowering(_route_p, functools.partial(_lower, on_cuda=True), platform="cuda")
