"""The jobs of fine-tuning, and of serving its adapters: frozen experts, with and without LoRA."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from benchmarks.trainer_jobs import Job, bare, random_experts
from moe_jax import Experts, LoRA, Routing, fused_moe, quantize
from moe_jax.bench.cases import STANDARD_TOKENS, Shape
from moe_jax.bench.layer import Batch, normal, with_gradients

RANK, ADAPTERS = 16, 8

Weights = tuple[Experts, LoRA | None]


def _weights(
    shape: Shape, scheme: str | None = None, stack: tuple[int, ...] | None = None
) -> Weights:
    """With a `stack`, also LoRA's factors, which have those axes before the experts'."""
    _, hidden, inner, count, _ = shape
    experts = quantize(random_experts(shape), scheme) if scheme else random_experts(shape)
    if stack is None:
        return experts, None
    sides = (RANK, hidden), (2, inner, RANK), (RANK, inner), (hidden, RANK)
    factors = (
        normal(6 + i, (*stack, count, *it), "bf16", fan_in=it[-1]) for i, it in enumerate(sides)
    )
    return experts, LoRA(*factors, scale=0.5)


def _frozen(_: Shape, backend: str, weights: Weights, batch: Batch) -> PyTree:
    """The experts get no gradient. With several adapters, the tokens take them in turn."""
    experts, lora = weights
    is_many = lora is not None and lora.down_a.ndim == 4
    ids = jax.lax.iota(jnp.int32, len(batch.x)) % ADAPTERS if is_many else None

    def model(x: Array, routing: Routing, lora: LoRA | None) -> Array:
        return fused_moe(x, routing, experts, lora=lora, adapter_ids=ids, backend=backend)

    return with_gradients(model, lora, batch)


def _job(over: str | None, backward: bool = True, **settings: object) -> Job:
    return Job(over, functools.partial(_weights, **settings), _frozen, backward)


# By name and tokens.
JOBS = {
    ("frozen bf16", 8192): _job(None),
    **{
        (f"frozen {scheme}", 8192): _job("frozen bf16", scheme=scheme)
        for scheme in ("fp8_block", "int4_w4a16", "mxfp4", "nvfp4")
    },
    ("LoRA on bf16", 8192): _job("frozen bf16", stack=()),
    ("LoRA on int4_w4a16", 8192): _job("frozen int4_w4a16", scheme="int4_w4a16", stack=()),
    **{
        (name, tokens): job
        for tokens in STANDARD_TOKENS
        for name, job in {
            "no adapter, forward": Job(None, random_experts, bare, backward=False),
            "one adapter, forward": _job("no adapter, forward", False, stack=()),
            "8 adapters, forward": _job("no adapter, forward", False, stack=(ADAPTERS,)),
        }.items()
    },
}
