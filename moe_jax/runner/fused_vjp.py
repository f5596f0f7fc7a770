"""The fused path's VJP: its two passes, tied together for `grad`, `vmap` and `remat`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from moe_jax.backends.abilities import Fp8Steps, InPlaceSteps
from moe_jax.backends.base import Backend, Options, Steps
from moe_jax.backends.xla import XLA, xla_layer
from moe_jax.experts import Experts, copies_of, in_parts, in_standard_form, masters_of
from moe_jax.quant.schemes import is_per_tensor
from moe_jax.quant.trained import FP8_BACKWARD, TrainedArray, transposed, with_master
from moe_jax.routing.record import Routing
from moe_jax.runner import passes
from moe_jax.runner.accumulation import lend_sums
from moe_jax.runner.fused_lora import as_steps_take
from moe_jax.runner.kernel_call import call_kernels, reverse_mode_only
from moe_jax.runner.passes import Inputs, Saved, Sum, Transposes
from moe_jax.runner.registry import Selected
from moe_jax.runner.unfused import unfused_layer

Trained = dict[str, Any]  # What gets the gradient of "w13" and of "w2": an array, or a pair.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    inputs: Inputs
    saved: Saved
    wanted: frozenset[str] = dataclasses.field(metadata={"static": True})


def trains_through_codes(backend: Backend, inputs: Inputs) -> bool:
    """Whether `fused_layer` can give these `TrainedArray`s their gradients."""
    scheme = inputs.experts.scheme
    has_fp8 = isinstance(backend.steps, Fp8Steps) and inputs.lora is None
    is_read = backend.steps is not None and scheme in backend.dgrad_schemes
    return is_read and (has_fp8 or scheme not in FP8_BACKWARD)


def fused_layer(steps: Steps, selected: Selected, inputs: Inputs, options: Options) -> Array:
    """If `selected.fallback`, XLA stands in for both passes where they are compiled for no GPU.

    The matrices come as the caller gave them, and are reshaped only inside the passes. So what is
    saved is the caller's own array, which a `scan` over layers need not stack a second time.
    """
    run, gated = functools.partial(call_kernels, selected.fallback), options.activation.gated
    scheme, in_place = inputs.experts.scheme, isinstance(steps, InPlaceSteps)
    has_backward = scheme in (None, *selected.backend.dgrad_schemes)
    has_masters = isinstance(inputs.experts.w2, TrainedArray)

    def shaped(inputs: Inputs) -> Inputs:
        return inputs._replace(experts=in_parts(inputs.experts, gated=gated))

    def forward(keep_hidden: bool, inputs: Inputs) -> tuple[Array, Saved]:
        return passes.forward(steps, options, keep_hidden, shaped(inputs))

    def by_xla(inputs: Inputs) -> Array:
        x, routing, experts, lora, adapter_ids, _ = shaped(inputs)
        if lora is None and not isinstance(experts.w2, TrainedArray):
            return xla_layer(x, routing, experts, options)
        lora = jax.tree.map(lambda factor: factor[0], lora) if adapter_ids is None else lora
        return unfused_layer(Selected(XLA), x, routing, experts, options, lora, adapter_ids)

    def forward_by_xla(inputs: Inputs) -> tuple[Array, Saved]:
        unused = jax.eval_shape(functools.partial(forward, has_backward), inputs)[1]
        return by_xla(inputs), jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), unused)

    def infer(inputs: Inputs) -> Array:
        return run(lambda inputs: forward(False, inputs)[0], by_xla, inputs)

    def train(primals: Any, trained: Any) -> tuple[tuple[Array, Trained], _Residuals]:
        wanted = _perturbed(_by_name(primals) | trained)
        inputs, trained = custom_vjp_primal_tree_values((primals, trained))
        y, (order, *rows) = run(functools.partial(forward, has_backward), forward_by_xla, inputs)
        saved = Saved(_named(order, "moe_plan"), *_named(rows, "moe_hidden"))
        return (y, trained), _Residuals(inputs, saved, wanted)

    def pull_back(residuals: _Residuals, cotangents: Any) -> tuple[Inputs, Trained]:
        (dy, returned), wanted = cotangents, residuals.wanted
        dy = jnp.zeros(dy.shape, dy.dtype) if isinstance(dy, SymbolicZero) else dy
        # Only arrays can be a kernel's operands. A sum that has not begun is known by its type.
        arrays = jax.tree.map(lambda it: None if isinstance(it, SymbolicZero) else it, returned)

        def sums(arrays: Trained) -> dict[str, Any]:
            return jax.tree.map(lambda it, array: Sum(it.shape, it.dtype, array), returned, arrays)

        def kernels(inputs: Inputs, saved: Saved, dy: Array, arrays: Trained) -> Any:
            in_fp8, experts = has_masters and scheme in FP8_BACKWARD, inputs.experts
            transposes = _transposes(experts.w13, experts.w2) if in_fp8 else None
            operands = shaped(inputs), saved, dy, sums(arrays), transposes
            return passes.backward(steps, options, wanted, *operands)

        def spare(inputs: Inputs, _: Saved, dy: Array, arrays: Trained) -> Any:
            inputs = _with_blank_masters(inputs, returned) if has_masters else inputs
            dinputs = jax.vjp(by_xla, inputs)[1](dy)[0]
            grads = _by_name(dinputs._replace(experts=masters_of(dinputs.experts)))
            for name, totals in sums(arrays).items():
                grads[name] = jax.tree.map(Sum.plus, totals, grads[name])
            return {name: grads[name] for name in wanted}

        arguments = residuals.inputs, residuals.saved, dy, arrays
        grad: Any = (run(kernels, spare, *arguments) if has_backward else spare(*arguments)).get
        only_read: Any = None  # The matrices' gradients go to `trained`.
        dexperts = Experts(only_read, only_read, grad("b13"), grad("b2"), layout=layout)
        dinputs = Inputs(grad("x"), Routing(grad("ids"), grad("weights")), dexperts, grad("lora"))
        return dinputs, {name: grad(name) for name in returned}

    experts = inputs.experts if in_place else in_standard_form(inputs.experts, gated=gated)
    experts = dataclasses.replace(experts, b13=in_parts(experts, gated=gated).b13)
    masters, layout = masters_of(experts), experts.layout
    trained = {"w13": masters.w13, "w2": masters.w2} if masters.scheme is None else {}
    apply = infer if options.load else _merging_under_vmap(infer)  # A load is one example's.
    layer = jax.custom_vjp(lambda inputs, trained: (apply(inputs), trained))
    layer.defvjp(train, pull_back, symbolic_zeros=True)
    inputs = inputs._replace(
        experts=copies_of(experts), lora=inputs.lora and as_steps_take(inputs.lora)
    )
    y, returned = layer(*reverse_mode_only((inputs, trained)))
    return lend_sums(y, returned, trained) if in_place else y


def _transposes(w13: Any, w2: Any) -> Transposes:
    return Transposes(transposed(w13), transposed(w2))


def _with_blank_masters(inputs: Inputs, like: Trained) -> Inputs:
    """No master's value is read, so none is saved."""

    def trained(name: str) -> TrainedArray:
        master = jnp.zeros_like(inputs.x, like[name].dtype, like[name].shape)
        return with_master(getattr(inputs.experts, name), master)

    experts = dataclasses.replace(inputs.experts, w13=trained("w13"), w2=trained("w2"))
    return inputs._replace(experts=experts)


def _by_name(inputs: Inputs) -> dict[str, Any]:
    x, routing, experts, lora, *_ = inputs
    named = {"x": x, "weights": routing.weights, "b13": experts.b13, "b2": experts.b2, "lora": lora}
    return named if experts.scheme else named | {"w13": experts.w13, "w2": experts.w2}


def _perturbed(primals: dict[str, Any]) -> frozenset[str]:
    """The names of the inputs whose gradients the caller asked for."""
    leaves = {name: jax.tree.leaves(tree) for name, tree in primals.items()}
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
        if any(jax.tree.leaves((flags.experts, flags.lora))) or shares_scale:
            axes = jax.tree.map(lambda flag: 0 if flag else None, flags)
            return jax.vmap(infer, [axes])(inputs), True

        def merged(array: Array, flag: bool) -> Array:
            return jnp.concatenate(array if flag else jax.lax.broadcast(array, (size,)))

        per_token = [(it.x, it.routing, it.adapter_ids) for it in (inputs, flags)]
        x, routing, adapter_ids = jax.tree.map(merged, *per_token)
        y = wrapped(inputs._replace(x=x, routing=routing, adapter_ids=adapter_ids))
        return y.reshape(size, -1, *y.shape[1:]), True

    return wrapped
