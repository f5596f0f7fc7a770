"""A backend of opaque steps that runs on a CPU, to test the runner's side of real kernels.

The steps are dense JAX, wrapped so that autodiff cannot look inside, and they leave NaN in the
rows that the protocol says may hold anything.
"""

import functools

import jax
import jax.numpy as jnp

from moe_jax import Backend, make_plan, register_backend
from moe_jax.activation import activate
from moe_jax.backends.base import HiddenGradient, Order
from moe_jax.plan import group_bounds, group_of

einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


def experts_of(rows, bounds):
    return group_of(jnp.arange(len(rows)), bounds)


def spoil(rows, order, dtype):
    used = jnp.arange(len(rows)) < order.bounds[-1]
    return jax.lax.stop_gradient(jnp.where(used, rows.T, jnp.nan).T.astype(dtype))


def gathered(source, order):
    return source.at[order.row_slots // (order.slot_rows.size // len(source))].get(mode="clip")


def matmul(lhs, rhs, bounds, *, transpose_rhs, dtype, precision=None):
    group = experts_of(lhs, bounds)
    matrices = (rhs.mT if transpose_rhs else rhs).at[group].get(mode="clip")
    out = jnp.where(group[:, None] < len(rhs), einsum("mk,mkn->mn", lhs, matrices), 0)
    return jax.lax.stop_gradient(out.astype(dtype))


def weight_gradient(lhs, rhs, bounds, *, precision=None):
    mine = experts_of(lhs, bounds) == jnp.arange(len(bounds) - 1)[:, None]
    left, right = (jnp.where(mine[..., None], side, 0) for side in (lhs, rhs))
    return jax.lax.stop_gradient(einsum("gmk,gmn->gkn", left, right).astype(lhs.dtype))


class Steps:
    def sort(self, ids, experts):
        plan = make_plan(ids, len(experts.w2))
        return Order(plan.row_slots, plan.slot_rows, group_bounds(plan.counts), None)

    def up(self, source, order, experts, activation, input_weights, keep_hidden):
        count, parts, _, width = experts.w13.shape
        bias = None if experts.b13 is None else experts.b13.reshape(count, -1)
        matrices = experts.w13.reshape(count, -1, width)
        h = self.project(gathered(source, order), order, matrices, bias, True)
        h = jnp.stack(jnp.split(h, parts, axis=1))
        scale = 1 if input_weights is None else gathered(input_weights.reshape(-1, 1), order)
        a = activate(activation, list(h * scale))
        return spoil(a, order, source.dtype), h if keep_hidden else None

    def project(self, rows, order, matrices, bias, transpose):
        out = matmul(rows, matrices, order.bounds, transpose_rhs=transpose, dtype=jnp.float32)
        if bias is not None:
            out += bias.at[experts_of(rows, order.bounds)].get(mode="clip")
        return spoil(out, order, rows.dtype)

    def hidden_gradient(self, source, order, w2, hidden, weights, options, keep_scaled):
        def scaled(h, w):
            if options.weight_on_input:
                return activate(options.activation, list(h * w))
            return activate(options.activation, list(h)) * w

        da = self.project(gathered(source, order), order, w2, None, False)
        a, pull_back = jax.vjp(scaled, hidden, gathered(weights.reshape(-1, 1), order))
        dh, dw = pull_back(da.astype(a.dtype))
        dh = spoil(jnp.concatenate(list(dh), axis=1), order, source.dtype)
        kept = spoil(a, order, source.dtype) if keep_scaled else None
        return HiddenGradient(dh, spoil(dw[:, 0], order, jnp.float32), kept)

    def outer(self, rows, source, order, transpose):
        sums = weight_gradient(rows, gathered(source, order), order.bounds)
        return sums.mT if transpose else sums


STAND_IN = "stand_in"
register_backend(Backend(STAND_IN, matmul, weight_gradient=weight_gradient, steps=Steps()))
