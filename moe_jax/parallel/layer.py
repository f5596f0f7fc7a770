"""`expert_parallel`: the routed experts of one layer, spread over a mesh."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from moe_jax.activation import ActivationLike, as_activation
from moe_jax.backends.base import Options
from moe_jax.experts import Experts, cast_matrices, check_fit, in_parts
from moe_jax.exporting import check_static_shape, register_record
from moe_jax.lora import LoRA, check_lora, checked_adapter_ids
from moe_jax.parallel.all_gather import AllGather
from moe_jax.parallel.axes import (
    EXPERT_AXIS,
    TENSOR_AXIS,
    Axes,
    find_axes,
    warn_if_ragged_across_hosts,
)
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layout import check_positive
from moe_jax.parallel.low_latency import LowLatency
from moe_jax.parallel.normal import Normal
from moe_jax.parallel.prefill import Prefill
from moe_jax.parallel.rank import Settings, layer_on_rank
from moe_jax.parallel.standard import Standard, sum_over
from moe_jax.parallel.tensor import tensor_shard
from moe_jax.parallel.tokens import join_shares, split_tokens, take_share
from moe_jax.parallel.weights import entry_specs
from moe_jax.quantization import rounded_for_training
from moe_jax.routing.balance import count_slots
from moe_jax.routing.inputs import checked_routing
from moe_jax.routing.placement import Placement, check_placement
from moe_jax.routing.record import Routing, as_routing, checked_ids
from moe_jax.routing.sharding import (
    AxisNames,
    free_axes,
    names_in,
    reshard,
    splits_of,
)
from moe_jax.runner.pipelines import mesh_here
from moe_jax.runner.registry import check_backend_name
from moe_jax.runner.sharding import on_devices
from moe_jax.runner.tuned import TileSettings, check_tiles
from moe_jax.runner.varying import with_weights

DISPATCHERS: dict[str, Dispatcher] = {
    dispatcher.format: dispatcher
    for dispatcher in (Standard(), Normal(), Prefill(), LowLatency(), AllGather())
}


@register_record
@dataclasses.dataclass(frozen=True)
class ParallelAux:
    """What a call saw, over the whole mesh.

    Attributes:
        counts: the slots that chose each logical expert, dropped or not.
        dropped: the slots lost to the dispatcher's `capacity`; 0 without one.
    """

    counts: Int[Array, " E"]
    dropped: Int[Array, ""]


def expert_parallel(
    x: Float[Array, "... H"],
    routing: Routing,
    experts: Experts,
    *,
    mesh: Mesh,
    axis: AxisNames = EXPERT_AXIS,
    dispatch: str | Dispatcher = "normal",
    return_aux: bool = False,
    tensor_axis: str | None = TENSOR_AXIS,
    fsdp_axis: AxisNames = None,
    chunks: int = 1,
    placement: Placement | None = None,
    activation: ActivationLike = "silu",
    weight_on_input: bool = False,
    combine: bool = True,
    fuse: bool = True,
    token_spec: PartitionSpec | None = None,
    backend: str = "auto",
    tiles: TileSettings = None,
    scheme: str | None = None,
    lora: LoRA | None = None,
    adapter_ids: Int[Array, "..."] | None = None,
) -> Any:
    """`fused_moe` with the experts divided among the ranks of a mesh axis.

    Nothing is dropped unless the dispatcher has a capacity. Its `headroom` sizes the buffers, and
    the ranks run as many rounds as the routing needs. Gradients are reverse-mode only.

    Args:
        x, routing, experts: whole arrays; `expert_shardings` says where the experts should lie.
        mesh: with explicit or automatic axes. All but `tensor_axis` split the tokens.
        axis: splits the experts. A tuple of names numbers the ranks row by row, and "normal" takes
            the first for that of the hosts. With None, no token leaves its device.
        dispatch: "standard", "normal", "prefill", "low_latency", "all_gather", or a dispatcher with
            settings.
        return_aux: whether to return (y, `ParallelAux`).
        tensor_axis: splits each expert along I. The default applies if the mesh has such an axis.
        fsdp_axis: splits the weights further. They are cast and then gathered, once for each pass,
            and their gradients are reduce-scattered.
        chunks: cuts each rank's tokens into this many parts, so that XLA can overlap one part's
            exchange with another's experts.
        placement: if given, `experts` are its physical experts, and the ids name logical ones.
        activation, weight_on_input, combine, fuse, token_spec, backend, scheme: as in `fused_moe`.
        tiles: as in `fused_moe`, for the call that each rank makes on its own experts.
        lora, adapter_ids: as in `fused_moe`. The factors are split, and placed, as the experts are.
    """
    options = Options(as_activation(activation), weight_on_input, combine)
    x, routing = jnp.asarray(x), as_routing(routing)
    check_static_shape("x", x.shape)
    check_fit(x, experts, gated=options.activation.gated)
    experts = rounded_for_training(experts, scheme)
    check_lora(lora, experts, gated=options.activation.gated)
    adapter_ids = checked_adapter_ids(x, lora, adapter_ids)
    check_positive("chunks", chunks)
    check_backend_name(backend)
    check_tiles(tiles, fuse=fuse)
    _check_placement(placement, experts)
    axes, dispatcher = find_axes(mesh, axis, tensor_axis, fsdp_axis), as_dispatcher(dispatch)
    if not axes.expert:
        dispatcher = Standard(capacity=dispatcher.capacity)
    warn_if_ragged_across_hosts(mesh, dispatcher._ragged_axes(axes.expert))
    ranks = axes.expert[0] if len(axes.expert) == 1 else axes.expert
    settings = Settings(dispatcher, ranks, chunks, options, fuse, backend, tiles)
    here = mesh_here(mesh)
    _check_free(here, axes)
    tokens, weights = (x, routing, adapter_ids), (experts, lora)
    return _run(tokens, weights, placement, here, axes, token_spec, settings, return_aux)


def as_dispatcher(dispatch: str | Dispatcher) -> Dispatcher:
    if isinstance(dispatch, Dispatcher):
        return dispatch
    if not isinstance(dispatch, str) or dispatch not in DISPATCHERS:
        raise ValueError(
            f"dispatch={dispatch!r} must be one of {', '.join(DISPATCHERS)}, or a dispatcher such "
            "as Normal(fp8=True)."
        )
    return DISPATCHERS[dispatch]


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _run(
    tokens: tuple[Array, Routing, Array | None],
    weights: tuple[Experts, LoRA | None],
    placement: Placement | None,
    mesh: Mesh | AbstractMesh,
    axes: Axes,
    token_spec: PartitionSpec | None,
    settings: Settings,
    return_aux: bool,
) -> Any:
    (x, routing, adapter_ids), (experts, lora) = tokens, weights
    count = experts.w2.shape[0] if placement is None else len(placement.copies)
    routing = checked_routing(routing, count, None, x)
    whole = axes.tensor + (axes.expert if settings.dispatcher._shares_tokens else ())
    split = split_tokens(x, mesh, [n for n in free_axes(mesh) if n not in whole], token_spec)
    token_axes = split.even + split.uneven

    # Cast first, so that whatever must move travels in x's dtype.
    experts = cast_matrices(experts, x.dtype)
    if axes.tensor:
        experts = in_parts(experts, gated=settings.options.activation.gated)
    if lora is not None and adapter_ids is not None:
        adapter_ids = checked_ids(adapter_ids, len(lora.down_a))
    weights = experts, jax.tree.map(lambda factor: factor.astype(x.dtype), lora)
    specs, gathered = entry_specs(weights, mesh, axes, token_axes)
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), weights)

    def serve(tokens: Any, shards: Any) -> tuple[Array, Array]:
        x, routing, adapter_ids = tokens
        experts, lora = tensor_shard(shards, shapes, axes.tensor) if axes.tensor else shards
        return layer_on_rank(x, routing, experts, settings, lora, adapter_ids)

    def on_device(tokens: Any, shards: Any, placement: Any) -> Any:
        x, routing, adapter_ids = tokens
        shape = x.shape if settings.options.combine else (*routing.ids.shape, x.shape[-1])
        counts = jax.lax.psum(count_slots(routing.ids, count), split.even)
        if routing.ids.size == 0:
            return jnp.zeros_like(x, shape=shape), ParallelAux(counts, jnp.int32(0))
        size = x.size // x.shape[-1]

        def share(array: Array, fill: int) -> Array:
            return take_share(array.reshape(size, -1), split.uneven, fill)

        x, ids, weights = share(x, 0), share(routing.ids, -1), share(routing.weights, 0)
        adapter_ids = None if adapter_ids is None else share(adapter_ids, -1)[:, 0]
        if placement is not None:
            # Ranks begin at different copies, or small batches would crowd one.
            ids = placement.to_physical(ids, jax.lax.axis_index(token_axes) if token_axes else 0)
        y, dropped = with_weights(serve, (x, Routing(ids, weights), adapter_ids), shards, gathered)
        y = join_shares(sum_over(y, axes.tensor), split.uneven, size)
        aux = ParallelAux(counts, jax.lax.psum(dropped, token_axes))
        return checkpoint_name(y, "moe_combine").reshape(shape), aux

    tokens = x, routing, adapter_ids
    in_specs = (
        jax.tree.map(lambda _: split.spec, tokens),
        specs,
        jax.tree.map(lambda _: PartitionSpec(), placement),
    )
    out_specs = split.spec, PartitionSpec()
    y, aux = on_devices(on_device, mesh, in_specs, out_specs, tokens, weights, placement)

    if not jax.typeof(x).sharding.mesh.empty:  # y lies as x does.
        *leading, last = splits_of(x)
        y = reshard(y, mesh, PartitionSpec(*leading, *[None] * (y.ndim - x.ndim), last))
    return (y, aux) if return_aux else y


def _check_free(mesh: Mesh | AbstractMesh, axes: Axes) -> None:
    if taken := [name for name in names_in(axes) if name not in free_axes(mesh)]:
        raise ValueError(
            f"The experts are to be split over {taken[0]!r}, but a shard_map or vmap around this "
            "call has taken that axis. Map over the other axes only, or call a dispatcher and "
            "run_experts on each rank's own arrays."
        )


def _check_placement(placement: Placement | None, experts: Experts) -> None:
    check_placement("placement", placement)
    if placement is None:
        return
    if (places := len(placement.physical_to_logical)) != experts.w2.shape[0]:
        raise ValueError(
            f"The placement has {places} places, but there are {experts.w2.shape[0]} experts. "
            "Use move_experts to fill its places."
        )
