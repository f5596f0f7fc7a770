"""Train a small byte-level MoE language model on each backend, and compare the loss curves.

    python -m benchmarks.train_lm --backends mosaic xla --out train_lm.json

Every run sees the same batches of this repository's text. Each backend starts from the weights of
two seeds. Backends agree if their curves are closer than one backend's are from seed to seed.
"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from benchmarks.markdown import markdown_table
from moe_jax import MoE
from moe_jax.bench.options import positive
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.results import versions
from moe_jax.bench.trial import UNTUNED

_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K = 256, 256, 8, 2
_LAYERS, _HEADS, _LENGTH = 2, 4, 128
_BALANCE_WEIGHT = 0.01
_SEEDS = (0, 1)


class Block(nnx.Module):
    def __init__(self, backend: str, rngs: nnx.Rngs) -> None:
        common = {"dtype": jnp.bfloat16, "param_dtype": jnp.float32, "rngs": rngs}
        self.attention_norm = nnx.RMSNorm(_HIDDEN, **common)
        self.attention = nnx.MultiHeadAttention(_HEADS, _HIDDEN, decode=False, **common)
        self.moe_norm = nnx.RMSNorm(_HIDDEN, **common)
        self.moe = MoE(_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K, backend=backend, **common)

    def __call__(self, x: Float[Array, "B L H"]) -> tuple[Float[Array, "B L H"], Float[Array, ""]]:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        y, aux = self.moe(self.moe_norm(x), return_aux=True)
        return x + y, aux.balance_loss


class LanguageModel(nnx.Module):
    def __init__(self, backend: str, rngs: nnx.Rngs) -> None:
        self.bytes = nnx.Embed(256, _HIDDEN, rngs=rngs)
        self.positions = nnx.Embed(_LENGTH, _HIDDEN, rngs=rngs)
        self.blocks = nnx.List([Block(backend, rngs) for _ in range(_LAYERS)])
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


def _batches(steps: int, size: int) -> Int[np.ndarray, "steps B L+1"]:
    root = Path(__file__).parent.parent
    files = sorted([*root.glob("docs/*.md"), *root.glob("moe_jax/**/*.py")])
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - _LENGTH, size=(steps, size, 1))
    return text[starts + np.arange(_LENGTH + 1)].astype(np.int32)


def _initial_state(seed: Int[Array, ""]) -> tuple[nnx.State, nnx.State]:
    """The parameters and the rest. Neither depends on the backend."""
    key = jax.random.key(seed, impl="rbg")  # This generator compiles much faster than the default.
    return nnx.state(LanguageModel("auto", nnx.Rngs(key)), nnx.Param, ...)


def _train(
    backend: str, state: tuple[nnx.State, nnx.State], batches: Int[Array, "steps B L+1"]
) -> Float[Array, " steps"]:
    graph = nnx.graphdef(nnx.eval_shape(lambda: LanguageModel(backend, nnx.Rngs(0))))
    params, rest = state
    steps = len(batches)
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps))

    def loss(params: nnx.State, text: Array) -> tuple[Array, Array]:
        return nnx.merge(graph, params, rest)(text)

    def step(carry: tuple, text: Array) -> tuple[tuple, Array]:
        params, moments = carry
        gradients, entropy = jax.grad(loss, has_aux=True)(params, text)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), entropy

    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[1]


def loss_curves(
    backends: Sequence[str], steps: int, batch_size: int
) -> dict[str, Float[np.ndarray, "seeds steps"]]:
    batches, initial_state = _batches(steps, batch_size), jax.jit(_initial_state)
    train = jax.jit(_train, static_argnums=0, compiler_options=UNTUNED)
    abstract = initial_state.eval_shape(0)
    with ThreadPoolExecutor() as pool:  # Compiling takes longer than training.
        programs = pool.map(lambda name: train.lower(name, abstract, batches).compile(), backends)
        states = [initial_state(seed) for seed in _SEEDS]
    return {
        backend: np.stack([program(state, batches) for state in states])
        for backend, program in zip(backends, programs, strict=True)
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backends", nargs="+", default=["mosaic", "xla"], help="default: mosaic xla")
    add("--steps", type=positive, default=300, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="sequences in a step (default: %(default)s)")
    output = output_argument(has_keys("device", "versions", "batch", "seeds", "losses"))
    add("--out", type=output, help="a JSON file for the curves")
    args = parser.parse_args(argv)

    try:
        curves = loss_curves(args.backends, args.steps, args.batch)
    except ValueError as error:
        parser.error(str(error))
    baseline = args.backends[-1]
    noise = np.abs(curves[baseline][0] - curves[baseline][1]).mean()
    gaps = {name: np.abs(curve - curves[baseline]).mean() for name, curve in curves.items()}

    rows = []
    for name, curve in curves.items():
        last = curve[:, -max(1, args.steps // 10) :].mean(1)
        rows.append([name, *(f"{loss:.4f}" for loss in (curve[0, 0], *last, gaps[name]))])
    header = ["Backend", "First loss", *(f"Last tenth, seed {seed}" for seed in _SEEDS)]
    print(markdown_table([*header, f"Mean distance from {baseline}"], rows))
    print(f"\nThe mean distance between the seeds' curves on {baseline} is {noise:.4f}.")
    if args.out:
        losses = {name: curve.astype(float).round(4).tolist() for name, curve in curves.items()}
        machine = {"device": jax.devices()[0].device_kind, "versions": versions("flax")}
        document = {**machine, "batch": args.batch, "seeds": _SEEDS, "losses": losses}
        args.out.save(document, indent=None)
    return int(not all(gap <= noise for gap in gaps.values()))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
