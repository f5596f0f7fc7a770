"""Our side of `whole_model`: Granite in Flax, trained by Optax."""

import functools
import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from benchmarks.whole_model import Sizes
from moe_jax import MoE

# Granite's own multipliers, and the base of its rotary angles.
_EMBEDDING, _RESIDUAL, _LOGITS, _THETA = 12, 0.22, 1 / 6, 1.5e6
_ADAMW = optax.adamw(1e-5)


def _rotated(x: Float[Array, "B L heads D"]) -> Float[Array, "B L heads D"]:
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None] * _THETA ** -(jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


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
        x += _RESIDUAL * self.out(mixed.reshape(x.shape))
        return x + _RESIDUAL * self.moe(self.moe_norm(x))


class Granite(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(sizes.vocab, sizes.hidden, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List([Block(sizes, rngs) for _ in range(sizes.layers)])
        self.norm = nnx.RMSNorm(sizes.hidden, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, tokens: Int[Array, "B L+1"]) -> Float[Array, ""]:
        x = _EMBEDDING * self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        logits = _LOGITS * self.embed.attend(self.norm(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _first_state(shapes: nnx.State, sizes: Sizes) -> tuple[PyTree, Int[Array, "B L+1"]]:
    """The parameters as transformers draws them, with AdamW's moments; and a batch."""
    # This generator compiles much faster than the default.
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), len(jax.tree.leaves(shapes)) + 1))

    def draw(like: jax.ShapeDtypeStruct) -> Array:
        if like.ndim == 1:
            return jnp.ones_like(like)
        return 0.02 * jax.random.normal(next(keys), like.shape, like.dtype)

    params = jax.tree.map(draw, shapes)
    tokens = jax.random.randint(next(keys), (sizes.batch, sizes.length + 1), 0, sizes.vocab)
    return (params, _ADAMW.init(params)), tokens


def _update(graph: nnx.GraphDef, state: PyTree, tokens: Array) -> tuple[PyTree, Float[Array, ""]]:
    params, moments = state
    loss, gradients = jax.value_and_grad(lambda params: nnx.merge(graph, params)(tokens))(params)
    changes, moments = _ADAMW.update(gradients, moments, params)
    return (optax.apply_updates(params, changes), moments), loss


def programs(sizes: Sizes) -> tuple[jax.stages.Traced, jax.stages.Traced]:
    """What makes the first state and the batch, and what takes a step. Neither needs memory yet."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Granite(sizes, nnx.Rngs(0))))
    first = jax.jit(functools.partial(_first_state, shapes, sizes)).trace()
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
