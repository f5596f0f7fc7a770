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
from moe_jax.parallel.axes import EXPERT_AXIS, TENSOR_AXIS, Axes, find_axes
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layout import check_positive
from moe_jax.parallel.low_latency import LowLatency
from moe_jax.parallel.normal import Normal
from moe_jax.parallel.prefill import Prefill
from moe_jax.parallel.rank import Settings, layer_on_rank
from moe_jax.parallel.standard import Standard, sum_over
from moe_jax.parallel.tensor import tensor_shard
from moe_jax.parallel.tokens import join_shares, split_tokens, take_share
from moe_jax.parallel.weights import expert_specs
from moe_jax.routing.balance import count_slots
from moe_jax.routing.inputs import checked_routing
from moe_jax.routing.placement import Placement
from moe_jax.routing.record import Routing, as_routing
from moe_jax.routing.sharding import (
    AxisNames,
    free_axes,
    names_in,
    reshard,
    splits_of,
)
from moe_jax.runner.pipelines import mesh_here
from moe_jax.runner.registry import check_backend_name
from moe_jax.runner.sharding import further_splits, on_devices
from moe_jax.runner.tuned import TileSettings, check_tiles
from moe_jax.runner.varying import with_weights

_BY_NAME: dict[str, Dispatcher] = {
    dispatcher.format: dispatcher for dispatcher in (Standard(), Normal(), Prefill(), LowLatency())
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
) -> Any:
    """`fused_moe` with the experts divided among the ranks of a mesh axis.

    Nothing is dropped unless the dispatcher has a capacity. Buffers hold twice a rank's balanced
    load, and the ranks run as many rounds as the routing needs. Gradients are reverse-mode only.

    Args:
        x, routing, experts: whole arrays; `expert_shardings` says where the experts should lie.
        mesh: with explicit or automatic axes. All but `tensor_axis` split the tokens.
        axis: splits the experts. A tuple of names numbers the ranks row by row. With None, no token
            leaves its device.
        dispatch: "standard", "normal", "prefill", "low_latency", or a dispatcher with settings.
        return_aux: whether to return (y, `ParallelAux`).
        tensor_axis: splits each expert along I. The default applies if the mesh has such an axis.
        fsdp_axis: splits the weights further, along H. They are cast and then gathered, once for
            each pass, and their gradients are reduce-scattered.
        chunks: cuts each rank's tokens into this many parts, so that XLA can overlap one part's
            exchange with another's experts.
        placement: if given, `experts` are its physical experts, and the ids name logical ones.
        activation, weight_on_input, combine, fuse, token_spec, backend: as in `fused_moe`.
        tiles: as in `fused_moe`, for the call that each rank makes on its own experts.
    """
    options = Options(as_activation(activation), weight_on_input, combine)
    x, routing = jnp.asarray(x), as_routing(routing)
    check_static_shape("x", x.shape)
    check_fit(x, experts, gated=options.activation.gated)
    check_positive("chunks", chunks)
    check_backend_name(backend)
    check_tiles(tiles, fuse=fuse)
    _check_placement(placement, experts)
    axes, dispatcher = find_axes(mesh, axis, tensor_axis, fsdp_axis), as_dispatcher(dispatch)
    if not axes.expert:
        dispatcher = Standard(capacity=dispatcher.capacity)
    ranks = axes.expert[0] if len(axes.expert) == 1 else axes.expert
    settings = Settings(dispatcher, ranks, chunks, options, fuse, backend, tiles)
    here = mesh_here(mesh)
    _check_free(here, axes)
    return _run(x, routing, experts, placement, here, axes, token_spec, settings, return_aux)


def as_dispatcher(dispatch: str | Dispatcher) -> Dispatcher:
    if isinstance(dispatch, Dispatcher):
        return dispatch
    if not isinstance(dispatch, str) or dispatch not in _BY_NAME:
        raise ValueError(
            f"dispatch={dispatch!r} must be one of {', '.join(_BY_NAME)}, or a dispatcher such "
            "as Normal(fp8=True)."
        )
    return _BY_NAME[dispatch]


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7, 8))
def _run(
    x: Array,
    routing: Routing,
    experts: Experts,
    placement: Placement | None,
    mesh: Mesh | AbstractMesh,
    axes: Axes,
    token_spec: PartitionSpec | None,
    settings: Settings,
    return_aux: bool,
) -> Any:
    count = experts.w2.shape[0] if placement is None else len(placement.copies)
    routing = checked_routing(routing, count, None, x)
    whole = axes.tensor + (axes.expert if isinstance(settings.dispatcher, Standard) else ())
    split = split_tokens(x, mesh, [n for n in free_axes(mesh) if n not in whole], token_spec)
    token_axes = split.even + split.uneven

    # Cast first, so that whatever must move travels in x's dtype.
    experts = cast_matrices(experts, x.dtype)
    if axes.tensor:
        experts = in_parts(experts, gated=settings.options.activation.gated)
    specs, gathered = _weight_specs(experts, mesh, axes, token_axes)
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), experts)

    def serve(tokens: tuple[Array, Routing], shards: Experts) -> tuple[Array, Array]:
        mine = tensor_shard(shards, shapes, axes.tensor) if axes.tensor else shards
        return layer_on_rank(*tokens, mine, settings)

    def on_device(x: Array, routing: Routing, shards: Experts, placement: Any) -> Any:
        shape = x.shape if settings.options.combine else (*routing.ids.shape, x.shape[-1])
        counts = jax.lax.psum(count_slots(routing.ids, count), split.even)
        if routing.ids.size == 0:
            return jnp.zeros_like(x, shape=shape), ParallelAux(counts, jnp.int32(0))
        tokens = x.size // x.shape[-1]
        x, ids, weights = (
            take_share(array.reshape(tokens, -1), split.uneven, fill)
            for array, fill in ((x, 0), (routing.ids, -1), (routing.weights, 0))
        )
        if placement is not None:
            # Ranks begin at different copies, or small batches would crowd one.
            ids = placement.to_physical(ids, jax.lax.axis_index(token_axes) if token_axes else 0)
        y, dropped = with_weights(serve, (x, Routing(ids, weights)), shards, gathered)
        y = join_shares(sum_over(y, axes.tensor), split.uneven, tokens)
        aux = ParallelAux(counts, jax.lax.psum(dropped, token_axes))
        return checkpoint_name(y, "moe_combine").reshape(shape), aux

    in_specs = (
        *jax.tree.map(lambda _: split.spec, (x, routing)),
        specs,
        jax.tree.map(lambda _: PartitionSpec(), placement),
    )
    out_specs = split.spec, PartitionSpec()
    y, aux = on_devices(on_device, mesh, in_specs, out_specs, x, routing, experts, placement)

    if not jax.typeof(x).sharding.mesh.empty:  # y lies as x does.
        *leading, last = splits_of(x)
        y = reshard(y, mesh, PartitionSpec(*leading, *[None] * (y.ndim - x.ndim), last))
    return (y, aux) if return_aux else y


def _weight_specs(
    experts: Experts, mesh: Mesh | AbstractMesh, axes: Axes, token_axes: tuple[str, ...]
) -> tuple[Any, Any]:
    """How each array enters the map, and the part of that split which is gathered there."""
    kept = expert_specs(experts, mesh, axes._replace(fsdp=()))
    if axes.fsdp:
        specs = expert_specs(experts, mesh, axes)
        only_fsdp = lambda entry: tuple(n for n in names_in([entry]) if n in axes.fsdp)  # noqa: E731
        return specs, jax.tree.map(lambda spec: PartitionSpec(*map(only_fsdp, spec)), specs)

    def joined(spec: PartitionSpec, further: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(*map(names_in, zip(spec, further, strict=True)))

    spare = [name for name in token_axes if name not in axes.expert]
    gathered = jax.tree.map(lambda array, spec: further_splits(array, spec, spare), experts, kept)
    return jax.tree.map(joined, kept, gathered), gathered


def _check_free(mesh: Mesh | AbstractMesh, axes: Axes) -> None:
    if taken := [name for name in names_in(axes) if name not in free_axes(mesh)]:
        raise ValueError(
            f"The experts are to be split over {taken[0]!r}, but a shard_map or vmap around this "
            "call has taken that axis. Map over the other axes only, or call a dispatcher and "
            "run_experts on each rank's own arrays."
        )


def _check_placement(placement: Placement | None, experts: Experts) -> None:
    if placement is None:
        return
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be a Placement, not {type(placement).__name__}.")
    if (places := len(placement.physical_to_logical)) != experts.w2.shape[0]:
        raise ValueError(
            f"The placement has {places} places, but there are {experts.w2.shape[0]} experts. "
            "Use move_experts to fill its places."
        )
