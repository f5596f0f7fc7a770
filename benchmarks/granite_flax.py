"""Our side of `whole_model`: Granite in Flax, trained by Optax."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from benchmarks.whole_model import EMBEDDING, LOGITS, RESIDUAL, Sizes
from moe_jax import MoE

_THETA = 1.5e6  # The base of the rotary angles.
_ADAMW = optax.adamw(1e-5)


def _rotated(x: Float[Array, "B L heads D"]) -> Float[Array, "B L heads D"]:
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None, None] * _THETA ** -(jnp.arange(half) / half)
    halves, sines = x.reshape(*x.shape[:-1], 2, half), jnp.sin(angles) * jnp.array([[-1], [1]])
    return (
        (halves * jnp.cos(angles) + jnp.flip(halves, -2) * sines).astype(x.dtype).reshape(x.shape)
    )


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        hidden, common = sizes.hidden, {"dtype": jnp.bfloat16, "rngs": rngs}
        self.heads, self.kv_heads = sizes.heads, sizes.kv_heads
        qkv_size = hidden + 2 * sizes.kv_heads * (hidden // sizes.heads)
        self.attention_norm = nnx.RMSNorm(hidden, **common)
        self.qkv = nnx.Linear(hidden, qkv_size, use_bias=False, **common)
        self.out = nnx.Linear(hidden, hidden, use_bias=False, **common)
        self.moe_norm = nnx.RMSNorm(hidden, **common)
        self.moe = MoE(hidden, sizes.intermediate, sizes.experts, sizes.top_k, **common)

    def __call__(self, x: Float[Array, "B L H"]) -> Float[Array, "B L H"]:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, x.shape[2] // self.heads)
        q, k, v = jnp.split(qkv, [self.heads, self.heads + self.kv_heads], 2)
        implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
        mixed = jax.nn.dot_product_attention(
            _rotated(q), _rotated(k), v, is_causal=True, implementation=implementation
        )
        x += RESIDUAL * self.out(mixed.reshape(x.shape))
        return x + RESIDUAL * self.moe(self.moe_norm(x))


class Granite(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(sizes.vocab, sizes.hidden, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List([Block(sizes, rngs) for _ in range(sizes.layers)])
        self.norm = nnx.RMSNorm(sizes.hidden, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, tokens: Int[Array, "B L+1"]) -> Float[Array, ""]:
        x = EMBEDDING * self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        logits = LOGITS * self.embed.attend(self.norm(x)).astype(jnp.float32)
        # The derivative of a gather from the logits would be a scatter into a float32 copy of them.
        targets = jax.nn.one_hot(tokens[:, 1:], logits.shape[-1])
        return (jax.nn.logsumexp(logits, -1) - (logits * targets).sum(-1)).mean()


class State(NamedTuple):
    params: nnx.State
    casts: nnx.State  # Of the experts. PyTorch's side too keeps bf16 weights beside its masters.
    moments: PyTree


def _prepared(model: Granite) -> Granite:
    for block in model.blocks:
        block.moe = block.moe.prepared()
    return model


def _casts(graph: nnx.GraphDef, params: nnx.State) -> nnx.State:
    return nnx.split(_prepared(nnx.merge(graph, params)), nnx.Param, ...)[2]


def _first_state(
    graph: nnx.GraphDef, shapes: nnx.State, sizes: Sizes
) -> tuple[State, Int[Array, "B L+1"]]:
    """The parameters as transformers draws them, and a batch."""
    # This generator compiles much faster than the default.
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), len(jax.tree.leaves(shapes)) + 1))

    def draw(like: jax.ShapeDtypeStruct) -> Array:
        if like.ndim == 1:
            return jnp.ones_like(like)
        return 0.02 * jax.random.normal(next(keys), like.shape, like.dtype)

    params = jax.tree.map(draw, shapes)
    tokens = jax.random.randint(next(keys), (sizes.batch, sizes.length + 1), 0, sizes.vocab)
    return State(params, _casts(graph, params), _ADAMW.init(params)), tokens


def _update(graph: nnx.GraphDef, state: State, tokens: Array) -> tuple[State, Float[Array, ""]]:
    """The next step's casts are made here, where the optimiser's kernel can write them."""
    with_casts = nnx.graphdef(_prepared(nnx.merge(graph, state.params)))

    def loss_of(params: nnx.State) -> Float[Array, ""]:
        return nnx.merge(with_casts, params, state.casts)(tokens)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    changes, moments = _ADAMW.update(gradients, state.moments, state.params)
    params = optax.apply_updates(state.params, changes)
    return State(params, _casts(graph, params), moments), loss


def programs(sizes: Sizes) -> tuple[jax.stages.Traced, jax.stages.Traced]:
    """What makes the first state and the batch, and what takes a step. Neither needs memory yet."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Granite(sizes, nnx.Rngs(0))))
    first = jax.jit(functools.partial(_first_state, graph, shapes, sizes)).trace()
    return first, jax.jit(functools.partial(_update, graph), donate_argnums=0).trace(
        *first.out_info
    )


class Trainer:
    packages = ("flax", "optax")

    def __init__(self) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    def prepare(self, cases: Sequence[Sizes]) -> None:
        self.compiled = {s: [each.lower().compile() for each in programs(s)] for s in cases}

    def start(self, sizes: Sizes) -> Callable[[], Array]:
        first, update = self.compiled[sizes]
        state, tokens = first()

        def step() -> Array:
            nonlocal state
            state, loss = update(state, tokens)
            return loss

        return step

    def peak_bytes(self) -> int | None:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def device_name(self) -> str:
        return jax.devices()[0].device_kind

    def use_device(self) -> None:
        float(jnp.ones(()) + 1)
