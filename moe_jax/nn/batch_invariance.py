"""For `MoE(batch_invariant=True)`: a dense GEMM with the same bits in any batch, and the limits."""

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Float32

from moe_jax.activation import Activation
from moe_jax.device import device_of
from moe_jax.experts import Experts, is_mixed, scheme_of
from moe_jax.nn.split_product import can_split, sum_over_terms
from moe_jax.runner.grouped import grouped_matmul
from moe_jax.runner.registry import Choice, backend_named, choose_backend, why_unfused
from moe_jax.runner.sharding import over_tokens

BACKEND = "mosaic"
_SIDE_MULTIPLE = 8  # Of a matrix that its GEMM takes.
_MOST_CHOICES = 16  # That its kernel sums.


@functools.partial(jax.jit, static_argnums=(2, 3))
def project_by_kernel(
    x: Float[Array, "... K"],
    weight: Float[Array, "N K"],
    token_spec: PartitionSpec | None,
    backend: str,
) -> Float32[Array, "... N"]:
    """x·weightᵀ with float32's precision, as grouped GEMMs of one group."""

    def gemm(rows: Float[Array, "T K"], matrix: Float[Array, "n K"]) -> Float32[Array, "T n"]:
        outputs, inputs = ((0, -side % _SIDE_MULTIPLE) for side in matrix.shape)
        operands = jnp.pad(rows, ((0, 0), inputs)), jnp.pad(matrix, (outputs, inputs))[None]
        options: Any = {"preferred_element_type": jnp.float32, "transpose_rhs": True}
        y = grouped_matmul(*operands, jnp.array([len(rows)]), backend=backend, **options)
        return y[:, : len(matrix)]

    def local(per_token: tuple[Array], weight: Array) -> Array:
        *leading, inputs = per_token[0].shape
        y = sum_over_terms(gemm, per_token[0].reshape(-1, inputs), weight, (0, 1))
        return y.reshape(*leading, -1)

    x, weight = (array if can_split(array) else array.astype(jnp.float32) for array in (x, weight))
    return over_tokens(local, (x,), weight, token_spec)


def check_settings(layer: Any) -> None:
    """Raise if the layer has the option, and a setting with which it cannot be kept."""
    if not layer.batch_invariant:
        return
    on_mesh = layer.parallelism
    if layer.capacity_factor is not None:
        refuse("a capacity lets other tokens take a token's place", "Set capacity_factor=None")
    if on_mesh and on_mesh.dispatch.capacity is not None:
        refuse("a capacity lets other tokens take a token's place", "Give the dispatcher none")
    if on_mesh and (on_mesh.axis or on_mesh.tensor_axis):
        refuse(
            "the order of a sum across devices changes with the batch",
            "Pass axis=None and tensor_axis=None, and split the weights by fsdp_axis alone",
        )
    if layer.sparsemixer is not None:
        refuse("no kernel computes SparseMixer's weights", "Set sparsemixer=None")
    if layer.top_k > _MOST_CHOICES:
        refuse(f"no kernel sums top_k={layer.top_k} answers", f"Choose {_MOST_CHOICES} at most")


def check_call(
    layer: Any, x: Float[Array, "... H"], mlps: Iterable[tuple[Experts, Activation]]
) -> None:
    """`check_settings`, and the same for the layer's routed and shared experts on x's device."""
    check_settings(layer)
    for experts, activation in mlps:
        _check_experts(experts)
        if device_of(x).is_gpu:
            _check_kernels(choose_backend(x, experts, backend=layer.backend), activation)


def _check_experts(experts: Experts) -> None:
    for matrices in (experts.w13, experts.w2):
        if scheme_of(matrices) == "fp8_tensor" and matrices.input_scale is None:
            refuse(
                "fp8_tensor takes its activations' scale from the whole batch",
                "Quantise with static input_scales or to fp8_channel, a shared expert not at all",
            )
    if is_mixed(experts):
        refuse("w13 and w2 of two schemes are combined by XLA", "Call dequantized() first")


def _check_kernels(choice: Choice, activation: Activation) -> None:
    if choice.name != BACKEND:
        refuse(
            f"the call would run on the {choice.name} backend ({choice.reason})",
            f"Use a GPU, a dtype and sizes that {BACKEND} takes, with backend='auto'",
        )
    if obstacle := why_unfused(backend_named(BACKEND), activation):
        refuse(f"XLA would combine the answers, as {obstacle}", "Write the activation without it")


def refuse(cause: str, way_out: str) -> NoReturn:
    raise ValueError(
        f"batch_invariant=True cannot be kept: {cause}. {way_out}, or leave the option out."
    )
