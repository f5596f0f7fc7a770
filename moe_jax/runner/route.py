"""The router: logits in, experts and weights out."""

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
from moe_jax.compat import varying_axes
from moe_jax.device import device_of
from moe_jax.routing.inputs import Mask, checked_logits, slot_ids, without_padding
from moe_jax.routing.record import Routing
from moe_jax.routing.scores import Score, check_score, weigh
from moe_jax.routing.selection import GroupScore, Selection, choose
from moe_jax.runner.registry import _BACKENDS, check_backend_name
from moe_jax.runner.sharding import over_tokens, vary_alike, vary_over


def route(
    logits: Float[Array, "... E"],
    top_k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = True,
    bias: Float[Array, " E"] | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore | None = None,
    scale: float = 1.0,
    mask: Mask = None,
    ids: Int[Array, "... k"] | None = None,
    backend: str = "auto",
) -> Routing:
    """Send each token to its `top_k` best experts, best first; ties go to the lower expert.

    All arithmetic is float32. Gradients reach `logits` through the weights only. The ids are
    named "moe_ids" for the policies of `jax.checkpoint`.

    Args:
        logits: one for each token and expert.
        top_k: the number of experts per token.
        score: what turns logits into weights: "softmax", "sigmoid" or "sqrtsoftplus".
        renormalize: whether a token's weights are divided by their sum.
        bias: added to the scores when choosing. It never enters a weight.
        num_groups: the experts form this many contiguous groups of equal size.
        top_groups: each token chooses only among its best groups.
        group_score: ranks groups by their "max" score or the sum of their "top2".
            None means "top2" with a bias and "max" without.
        scale: multiplies the weights, after renormalising.
        mask: False on padding, whose slots get id -1 and weight 0.
        ids: a choice made elsewhere, which takes the place of bias and groups and is only
            weighed. An id outside [0, E) comes back as -1 with weight 0.
        backend: a backend's name. "mosaic", and "auto" on a Hopper GPU, route in one kernel
            where they can. Otherwise XLA routes, by the same rules.
    """
    check_backend_name(backend)
    check_score(score)
    given = jnp.asarray(logits)
    logits = checked_logits(given, mask)
    num_experts = logits.shape[-1]
    selection = Selection(top_k, num_groups, top_groups, group_score)
    selection.check(num_experts)
    if bias is not None:
        bias = jnp.asarray(bias, jnp.float32)
        if bias.shape != (num_experts,):
            raise ValueError(
                f"bias has shape {bias.shape}; it needs one entry per expert: ({num_experts},)."
            )

    with jax.named_scope("route"):
        if ids is None and (found := _find_router(backend, given, selection)):
            # Only a plain number can be compiled into a kernel.
            is_static = type(scale) in (int, float)
            call = _Call(*found, selection, score, bool(renormalize), scale if is_static else 1)
            ids, weights = _run(call, *jax.lax.stop_gradient((given, bias)))
            ids = checkpoint_name(without_padding(ids, mask, fill=-1), "moe_ids")
            weights = _with_derivative(call, without_padding(weights, mask), logits, ids)
            return Routing(ids, weights if is_static else scale * weights)
        if ids is None:
            ids = choose(jax.lax.stop_gradient(logits), selection, score, bias)
        ids = slot_ids(ids, logits.shape[:-1], num_experts, mask)
        if ids.shape[-1] != top_k:
            raise ValueError(f"ids have {ids.shape[-1]} choices per token, but top_k={top_k}.")
        ids = checkpoint_name(ids, "moe_ids")
        return Routing(ids, scale * weigh(logits, ids, score, renormalize=renormalize))


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static settings of a call that a backend's router takes."""

    router: Router
    needs_cuda: bool
    selection: Selection
    score: Score
    renormalize: bool
    scale: float

    def weigh(self, logits: Float[Array, "... E"], ids: Int[Array, "... k"]) -> Array:
        return self.scale * weigh(logits, ids, self.score, renormalize=self.renormalize)

    def by_xla(self, logits: Float[Array, "... E"], bias: Array | None = None) -> list[Array]:
        logits = checked_logits(logits, None)
        ids = choose(logits, self.selection, self.score, bias)
        return [ids, self.weigh(logits, ids)]

    def by_kernel(self, logits: Float[Array, "... E"], bias: Array | None = None) -> list[Array]:
        def local(per_token: tuple[Array], bias: Array | None) -> Any:
            *leading, experts = per_token[0].shape
            rows = per_token[0].reshape(-1, experts)
            routing = self.router(
                rows, bias, self.selection, self.score, self.renormalize, self.scale
            )
            slots = routing.ids, routing.weights
            return [vary_over(a.reshape(*leading, -1), varying_axes(rows)) for a in slots]

        return list(over_tokens(local, (logits,), bias, None))


def _find_router(backend: str, logits: Array, selection: Selection) -> tuple[Router, bool] | None:
    """The backend's router if it takes the call, and whether it runs only on a GPU."""
    device, name = device_of(logits), "mosaic" if backend == "auto" else backend
    # Asked for by name where there is no GPU, the kernel can still be lowered for one.
    if name == "mosaic" and not device.is_hopper and (backend == "auto" or device.is_gpu):
        return None
    router = _BACKENDS[name]().router
    if router is None or not router.takes(logits.shape[-1], selection):
        return None
    return router, name == "mosaic"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(
    call: _Call, weights: Float[Array, "... k"], logits: Float[Array, "... E"], ids: Array
) -> Float[Array, "... k"]:
    return weights


@_with_derivative.defjvp
def _weigh_again(call: _Call, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The weights are XLA's too: they then belong to the ids even if a checkpoint saved only those.
    _, logits, ids = primals
    return jax.jvp(lambda logits: call.weigh(logits, ids), (logits,), (tangents[1],))


@functools.partial(jax.jit, static_argnums=0)
def _run(call: _Call, logits: Float[Array, "... E"], bias: Array | None) -> list[Array]:
    return _route_p.bind(*vary_alike([logits] if bias is None else [logits, bias]), call=call)


def _result_types(logits: Any, *_: Any, call: _Call) -> list[Any]:
    shape = (*logits.shape[:-1], call.selection.top_k)
    sharding = logits.sharding.update(spec=jax.P(*logits.sharding.spec[:-1], None))
    return [
        logits.update(shape=shape, dtype=jnp.dtype(dtype), sharding=sharding, weak_type=False)
        for dtype in (jnp.int32, jnp.float32)
    ]


def _batch(arrays: Any, axes: Any, *, call: _Call) -> tuple[list[Array], list[int]]:
    """Examples that share a bias are just more tokens."""
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(call.by_xla, tuple(axes))(*arrays), [0, 0]
    return _route_p.bind(jnp.moveaxis(arrays[0], axes[0], 0), *arrays[1:], call=call), [0, 0]


def _lower(context: Any, *arrays: Any, call: _Call, on_cuda: bool) -> Any:
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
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
