"""The fused path's VJP: its two passes, tied together for `grad`, `vmap` and `remat`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array

from moe_jax.backends.base import Options, Steps
from moe_jax.backends.xla import xla_layer
from moe_jax.experts import Experts
from moe_jax.quant.schemes import is_per_tensor
from moe_jax.routing.record import Routing
from moe_jax.runner import passes
from moe_jax.runner.kernel_call import call_kernels, reverse_mode_only
from moe_jax.runner.passes import Inputs, Saved


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    inputs: Inputs
    saved: Saved
    wanted: frozenset[str] = dataclasses.field(metadata={"static": True})


def fused_layer(steps: Steps, fallback: bool, inputs: Inputs, options: Options) -> Array:
    """With `fallback`, XLA stands in for both passes where they are compiled for no GPU."""
    run = functools.partial(call_kernels, fallback)
    # Kernels read quantised matrices along one axis only, so XLA carries gradients through them.
    has_backward = inputs.experts.scheme is None
    forward = functools.partial(passes.forward, steps, options)

    def by_xla(inputs: Inputs) -> Array:
        return xla_layer(*inputs, options)

    def forward_by_xla(inputs: Inputs) -> tuple[Array, Saved]:
        unused = jax.eval_shape(functools.partial(forward, has_backward), inputs)[1]
        return by_xla(inputs), jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), unused)

    def backward_by_xla(wanted: frozenset[str], inputs: Inputs, _: Saved, dy: Array) -> Any:
        grads = _by_name(jax.vjp(by_xla, inputs)[1](dy)[0])
        return {name: grads[name] for name in wanted}

    def infer(inputs: Inputs) -> Array:
        return run(lambda inputs: forward(False, inputs)[0], by_xla, inputs)

    def train(primals: Any) -> tuple[Array, _Residuals]:
        inputs = custom_vjp_primal_tree_values(primals)
        y, (order, hidden) = run(functools.partial(forward, has_backward), forward_by_xla, inputs)
        saved = Saved(_named(order, "moe_plan"), _named(hidden, "moe_hidden"))
        return y, _Residuals(inputs, saved, _perturbed(primals))

    def pull_back(residuals: _Residuals, dy: Array) -> tuple[Inputs]:
        arguments = residuals.inputs, residuals.saved, dy
        spare = functools.partial(backward_by_xla, residuals.wanted)
        kernels = functools.partial(passes.backward, steps, options, residuals.wanted)
        grad: Any = (run(kernels, spare, *arguments) if has_backward else spare(*arguments)).get
        dexperts = Experts(grad("w13"), grad("w2"), grad("b13"), grad("b2"))
        return (Inputs(grad("x"), Routing(grad("ids"), grad("weights")), dexperts),)

    layer = jax.custom_vjp(lambda inputs: _merging_under_vmap(infer)(inputs))
    layer.defvjp(train, pull_back, symbolic_zeros=True)
    return layer(reverse_mode_only(inputs))


def _by_name(inputs: Inputs) -> dict[str, Any]:
    return {"x": inputs.x, "weights": inputs.routing.weights, **vars(inputs.experts)}


def _perturbed(primals: Any) -> frozenset[str]:
    """The names of the inputs whose gradients the caller asked for."""
    leaves = {name: jax.tree.leaves(tree) for name, tree in _by_name(primals).items()}
    return frozenset(name for name in leaves if any(leaf.perturbed for leaf in leaves[name]))


def _named(tree: Any, name: str) -> Any:
    return jax.tree.map(lambda array: checkpoint_name(array, name), tree)


def _merging_under_vmap(infer: Callable[[Inputs], Array]) -> Callable[[Inputs], Array]:
    """Examples that share their experts are simply more tokens."""
    wrapped = jax.custom_batching.custom_vmap(infer)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], inputs: Inputs) -> tuple[Array, bool]:
        (flags,) = batched
        shares_scale = is_per_tensor(inputs.experts.scheme)  # Among all the tokens of a call.
        if any(jax.tree.leaves(flags.experts)) or shares_scale:
            axes = jax.tree.map(lambda flag: 0 if flag else None, flags)
            return jax.vmap(infer, [axes])(inputs), True

        def merged(array: Array, flag: bool) -> Array:
            return jnp.concatenate(array if flag else jax.lax.broadcast(array, (size,)))

        x, routing = jax.tree.map(merged, inputs[:2], flags[:2])
        y = wrapped(Inputs(x, routing, inputs.experts))
        return y.reshape(size, -1, *y.shape[1:]), True

    return wrapped
