"""A small byte-level MoE language model, and its training on this repository's text."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from moe_jax import MoE
from moe_jax.bench.trial import UNTUNED

_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K = 256, 256, 8, 2
_LAYERS, _HEADS, _LENGTH = 2, 4, 128
_BALANCE_WEIGHT = 0.01

TRAINING_TEXT, UNSEEN_TEXT = ("docs/*.md", "moe_jax/**/*.py"), ("README.md", "benchmarks/*.py")

State = tuple[nnx.State, nnx.State]  # The parameters and the rest.
Batches = Int[Array | np.ndarray, "steps B L+1"]


class Settings(NamedTuple):
    """Of the MoE layers. The initial weights depend on neither."""

    backend: str = "auto"
    scheme: str | None = None


class Block(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        common = {"dtype": jnp.bfloat16, "param_dtype": jnp.float32, "rngs": rngs}
        self.attention_norm = nnx.RMSNorm(_HIDDEN, **common)
        self.attention = nnx.MultiHeadAttention(_HEADS, _HIDDEN, decode=False, **common)
        self.moe_norm = nnx.RMSNorm(_HIDDEN, **common)
        self.moe = MoE(_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K, **settings._asdict(), **common)

    def __call__(self, x: Float[Array, "B L H"]) -> tuple[Float[Array, "B L H"], Float[Array, ""]]:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        y, aux = self.moe(self.moe_norm(x), return_aux=True)
        return x + y, aux.balance_loss


class LanguageModel(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        self.bytes = nnx.Embed(256, _HIDDEN, rngs=rngs)
        self.positions = nnx.Embed(_LENGTH, _HIDDEN, rngs=rngs)
        self.blocks = nnx.List([Block(settings, rngs) for _ in range(_LAYERS)])
        self.norm = nnx.RMSNorm(_HIDDEN, rngs=rngs)

    def __call__(self, text: Int[Array, "B L+1"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The loss to train on, and its cross-entropy part in nats per byte."""
        x, imbalance = self.bytes(text[:, :-1]) + self.positions(jnp.arange(_LENGTH)), 0.0
        for block in self.blocks:
            x, balance_loss = block(x)
            imbalance += balance_loss
        logits = self.bytes.attend(self.norm(x))
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()
        return entropy + _BALANCE_WEIGHT * imbalance, entropy


def batches_of(patterns: Sequence[str], steps: int, size: int) -> Batches:
    root = Path(__file__).parent.parent
    files = sorted(file for pattern in patterns for file in root.glob(pattern))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - _LENGTH, size=(steps, size, 1))
    return text[starts + np.arange(_LENGTH + 1)].astype(np.int32)


@jax.jit
def initial_state(seed: Int[Array, ""]) -> State:
    key = jax.random.key(seed, impl="rbg")  # This generator compiles much faster than the default.
    return nnx.state(LanguageModel(Settings(), nnx.Rngs(key)), nnx.Param, ...)


def train(
    settings: Settings, state: State, batches: Batches
) -> tuple[State, Float[Array, " steps"]]:
    """The last state, and each step's cross-entropy."""
    graph, (params, rest), steps = _graph(settings), state, len(batches)
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps))

    def loss(params: nnx.State, text: Array) -> tuple[Array, Array]:
        return nnx.merge(graph, params, rest)(text)

    def step(carry: tuple, text: Array) -> tuple[tuple, Array]:
        params, moments = carry
        gradients, entropy = jax.grad(loss, has_aux=True)(params, text)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), entropy

    (params, _), curve = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    return (params, rest), curve


def served_loss(settings: Settings, state: State, batches: Batches) -> Float[Array, ""]:
    """The mean cross-entropy, with the experts quantised in the scheme if there is one."""
    model = nnx.merge(_graph(Settings(settings.backend)), *state)
    for block in model.blocks if settings.scheme else ():
        block.moe = block.moe.quantized(settings.scheme)
    return jax.lax.map(lambda text: model(text)[1], batches).mean()


def compiled_for_each(
    settings: Sequence[Settings], function: Callable[..., Any], batches: Batches
) -> list[Callable[[State, Batches], Any]]:
    """`train` or `served_loss`, compiled side by side: that takes longer than running them."""
    jitted = jax.jit(function, static_argnums=0, compiler_options=UNTUNED)
    abstract = initial_state.eval_shape(0)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda it: jitted.lower(it, abstract, batches).compile(), settings))


def _graph(settings: Settings) -> nnx.GraphDef:
    return nnx.graphdef(nnx.eval_shape(lambda: LanguageModel(settings, nnx.Rngs(0))))
