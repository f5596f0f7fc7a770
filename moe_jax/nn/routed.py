"""The layer's routed experts, on one device or across a mesh."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation, as_activation
from moe_jax.experts import Experts, Matrices, scheme_of
from moe_jax.lora import LoRA
from moe_jax.nn.checks import check_sizes
from moe_jax.nn.dense import Dense
from moe_jax.nn.mesh import Parallelism
from moe_jax.nn.state import Entries, Entry, with_casts
from moe_jax.parallel.copies import move_experts, sources_of
from moe_jax.parallel.layer import expert_parallel
from moe_jax.quantization import dequantize, quantize
from moe_jax.routing.placement import Placement, check_placement
from moe_jax.routing.record import Routing
from moe_jax.runner.fused import fused_moe
from moe_jax.runner.tuned import TileSettings

Tree = TypeVar("Tree")

PLACEMENT = tuple(field.name for field in dataclasses.fields(Placement))


@dataclasses.dataclass(frozen=True)
class RoutedExperts(Dense):
    """A part of `MoE`: each field is the layer's attribute of that name.

    The experts work at width L, which is H unless there is a latent space.
    """

    w13: Matrices
    w2: Matrices
    w13_cast: Matrices | None
    w2_cast: Matrices | None
    b13: Float[Array, "E *parts I"] | None
    b2: Float[Array, "E L"] | None
    latent_in: Float[Array, "L H"] | None
    latent_norm: Float[Array, " L"] | None
    latent_out: Float[Array, "H L"] | None
    physical_to_logical: Int[Array, " P"] | None
    logical_to_physical: Int[Array, "E P-E+1"] | None
    copies: Int[Array, " E"] | None
    num_experts: int
    identity_experts: int
    activation: Activation
    scheme: str | None
    weight_on_input: bool
    scale: float
    norm_eps: float
    tiles: TileSettings
    parallelism: Parallelism | None

    @staticmethod
    def entries(
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        on_mesh: Parallelism | None,
        *,
        gated: bool,
        use_bias: bool,
        latent_size: int,
        use_latent_norm: bool,
    ) -> Entries:
        check_sizes(0, latent_size=latent_size)
        if use_latent_norm and not latent_size:
            raise ValueError("use_latent_norm=True needs a latent space: give a latent_size.")
        width, parts = latent_size or hidden_size, (2,) if gated else ()
        w13 = (num_experts, *parts, intermediate_size, width)
        w2 = (num_experts, width, intermediate_size)
        shapes: Any = [jax.ShapeDtypeStruct(s, jnp.float32) for s in (w13, w2, w13[:-1], w2[:-1])]
        places = shardings_by_name(Experts(*shapes), on_mesh)
        return {
            "w13": Entry("matrices", w13, places["w13"]),
            "w2": Entry("matrices", w2, places["w2"]),
            "b13": Entry("biases", w13[:-1], places["b13"]) if use_bias else None,
            "b2": Entry("biases", w2[:-1], places["b2"]) if use_bias else None,
            "latent_in": Entry("matrices", (width, hidden_size)) if latent_size else None,
            "latent_norm": Entry("gains", (width,)) if use_latent_norm else None,
            "latent_out": Entry("matrices", (hidden_size, width)) if latent_size else None,
            **dict.fromkeys(PLACEMENT),
        }

    @property
    def experts(self) -> Experts:
        return Experts(self.w13, self.w2, self.b13, self.b2)

    @property
    def nonlinearity(self) -> Activation:
        return as_activation(self.activation)

    @property
    def placement(self) -> Placement | None:
        tables = [getattr(self, name) for name in PLACEMENT]
        return None if tables[0] is None else Placement(*tables)

    # These three give the entries of the state that they replace.

    def quantized(self, scheme: str, **options: Any) -> dict[str, Matrices]:
        experts = quantize(self.experts, scheme, **options)
        return {"w13": experts.w13, "w2": experts.w2}

    def dequantized(self, dtype: DTypeLike) -> dict[str, Matrices]:
        dense = dequantize(self.experts, dtype)
        frozen = (name for name in ("w13", "w2") if scheme_of(getattr(self, name)))
        return {name: getattr(dense, name) for name in frozen}

    def moved(self, new: Placement | None) -> dict[str, Any]:
        check_placement("placement", new)
        if new is not None and len(new.copies) != self.num_experts:
            raise ValueError(
                f"The placement is of {len(new.copies)} experts, but the layer has "
                f"{self.num_experts}. Leave identity experts out of the counts."
            )
        experts = self.move(self.experts, new)
        arrays = {name: array for name, array in vars(experts).items() if array is not None}
        return arrays | {name: getattr(new, name, None) for name in PLACEMENT}

    def move(self, stacks: Tree, new: Placement | None) -> Tree:
        """Arrays that begin with the physical experts, as they would lie under `new`."""
        old, on_mesh = self.placement, self.parallelism
        if on_mesh is not None:
            return move_experts(stacks, old, new, mesh=on_mesh.mesh, axis=on_mesh.axis)
        sources = sources_of(old, new, self.num_experts)
        return jax.tree.map(lambda array: array[sources], stacks)

    def __call__(
        self,
        x: Float[Array, "... H"],
        routing: Routing,
        lora: LoRA | None,
        adapter_ids: Int[Array, "..."] | None,
    ) -> tuple[Float[Array, "... H"], Int[Array, ""] | int]:
        """The experts' weighted sum, in x's dtype or float32, and a dispatcher's drops."""
        settled = self.settled
        if self.latent_in is not None:
            x = settled(self.project(x, self.latent_in.astype(x.dtype)).astype(x.dtype))
        y, dropped = self._run(x, routing, lora, adapter_ids)  # It skips the identity experts' ids.
        if self.identity_experts:
            weight = self.sum_slots(jnp.where(routing.ids >= self.num_experts, routing.weights, 0))
            y = settled(y.astype(jnp.float32) + settled(weight * x.astype(jnp.float32)))
        if self.weight_on_input:  # Otherwise the routing's weights hold the scale.
            y = settled(y.astype(jnp.float32) * jnp.asarray(self.scale, jnp.float32))
        if self.latent_norm is not None:
            y = self.rms_norm(y, self.latent_norm, self.norm_eps)
        if self.latent_out is not None:
            y = self.project(y.astype(x.dtype), self.latent_out.astype(x.dtype))
        return y, dropped

    def _run(
        self, x: Float[Array, "... L"], routing: Routing, lora: LoRA | None, ids: Array | None
    ) -> tuple[Float[Array, "... L"], Int[Array, ""] | int]:
        options: dict[str, Any] = {
            "activation": self.activation,
            "weight_on_input": self.weight_on_input,
            "token_spec": self.token_spec,
            "backend": self.backend,
            "tiles": self.tiles,
        }
        if lora is not None:
            options |= {"lora": lora, "adapter_ids": ids}
        experts = with_casts(self.experts, (self.w13_cast, self.w2_cast), x.dtype, self.scheme)
        placement = self.placement
        if self.parallelism is None:
            if placement is not None:
                routing = Routing(placement.to_physical(routing.ids), routing.weights)
            return fused_moe(x, routing, experts, **options), 0
        options |= self.parallelism.options | {"placement": placement}
        y, aux = expert_parallel(x, routing, experts, return_aux=True, **options)
        return y, aux.dropped


def shardings_by_name(experts: Experts, on_mesh: Parallelism | None) -> dict[str, Any]:
    """Where each of the routed experts' entries belongs."""
    return vars(on_mesh.shardings(experts)) if on_mesh else dict.fromkeys(vars(experts))
