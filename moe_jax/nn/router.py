"""The layer's router: tokens to logits, logits to a routing, and what `MoEAux` says of both."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from moe_jax.device import device_of
from moe_jax.nn import batch_invariance
from moe_jax.nn.checks import check_sizes
from moe_jax.nn.dense import Dense, add_bias, for_each_token, splits
from moe_jax.nn.state import Entries, Entry, MoEAux
from moe_jax.quant.gradients import straight_through
from moe_jax.routing.balance import count_slots, load_balance_loss, sequence_balance_loss, z_loss
from moe_jax.routing.capacity import apply_capacity
from moe_jax.routing.hashing import look_up_experts
from moe_jax.routing.inputs import Mask, checked_routing, overridden, rounded
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.routing.scores import Score
from moe_jax.routing.selection import GroupScore, Selection
from moe_jax.routing.sharding import like_leading, reshard_like
from moe_jax.runner.route import route
from moe_jax.runner.route_kernel import Call, find_router, route_by_kernel_alone


@dataclasses.dataclass(frozen=True)
class Router(Dense):
    """A part of `MoE`: each field is the layer's attribute of that name.

    It chooses among N experts: the E real ones, and then the identity experts.
    """

    router: Float[Array, "N H"]
    router_bias: Float[Array, " N"] | None
    router_norm: Float[Array, " H"] | None
    expert_scale: Float[Array, " N"] | None
    selection_bias: Float32[Array, " N"] | None
    hash_table: Int[Array, "vocab k"] | None
    num_experts: int
    identity_experts: int
    top_k: int
    score: Score
    renormalize: bool
    num_groups: int
    top_groups: int
    group_score: GroupScore | None
    sparsemixer: float | None
    logit_cap: float | None
    norm_eps: float
    scale: float
    weight_on_input: bool
    capacity_factor: float | None

    @staticmethod
    def entries(
        hidden_size: int,
        choices: int,
        selection: Selection,
        *,
        use_bias: bool,
        use_norm: bool,
        use_expert_scale: bool,
        use_selection_bias: bool,
        hash_vocab_size: int,
    ) -> Entries:
        selection.check(choices)
        check_sizes(0, hash_vocab_size=hash_vocab_size)
        if hash_vocab_size and (use_selection_bias or selection.num_groups != 1):
            raise ValueError(
                "A hash table fixes the choice, so it takes no selection bias or groups."
            )
        table = Entry("table", (hash_vocab_size, selection.top_k), choices=choices)
        return {
            "router": Entry("matrices", (choices, hidden_size)),
            "router_bias": Entry("biases", (choices,)) if use_bias else None,
            "router_norm": Entry("gains", (hidden_size,)) if use_norm else None,
            "expert_scale": Entry("gains", (choices,)) if use_expert_scale else None,
            "selection_bias": Entry("offsets", (choices,)) if use_selection_bias else None,
            "hash_table": table if hash_vocab_size else None,
        }

    @property
    def choices(self) -> int:
        return self.num_experts + self.identity_experts

    def logits(self, x: Float[Array, "... H"]) -> Float32[Array, "... N"]:
        """The weights are never narrowed to x's dtype: that would reorder near-ties."""
        logits = self.settled(add_bias(self._product(x), self.router_bias))
        if self.logit_cap is None:
            return logits
        return self.settled(float(self.logit_cap) * jnp.tanh(logits / float(self.logit_cap)))

    def _product(self, x: Float[Array, "... H"]) -> Float32[Array, "... N"]:
        gain, factor = self.router_norm, x.shape[-1] ** -0.5
        if gain is None:
            return self.project_precisely(x, self.router)
        if not (self.batch_invariant or splits(x, self.router)):
            normed = self.rms_norm(rounded(x), gain, self.norm_eps)
            return self.project_precisely(normed * factor, self.router)
        # The norm's factors go around the product, so that x keeps its 16 bits.
        gain = self.settled(for_each_token(gain, self.router) * factor)
        product = self.project_precisely(x, self.settled(self.router.astype(jnp.float32) * gain))
        return self.settled(product * self.inverse_rms(rounded(x), self.norm_eps))

    def choose(
        self,
        logits: Float32[Array, "... N"],
        mask: Mask,
        given: Routing | None,
        replayed: Int[Array, "... k"] | None,
        token_ids: Int[Array, "..."] | None,
    ) -> Routing:
        """The routing that the tokens ask for, which is the caller's if one is `given`."""
        if given is not None:
            if replayed is not None:
                raise ValueError(
                    "Pass ids or routing, not both: ids fixes the experts and lets the router "
                    "weigh them, and routing fixes their weights too."
                )
            return jax.tree.map(self.settled, checked_routing(given, self.choices, mask, logits))
        kernel, ids = self._invariant_kernel(logits), None
        if self.hash_table is not None:
            ids = look_up_experts(self.hash_table, token_ids, logits.shape[:-1])
        elif kernel is not None:
            ids = self._launch(kernel, logits, self.selection_bias, None).ids
        elif replayed is not None:
            ids = self._route(jax.lax.stop_gradient(logits), mask, None).ids
        if ids is not None and replayed is not None:
            ids = overridden(ids, replayed, logits, self.choices)
        routing = self._route(logits, mask, ids)
        ids, weights = routing.ids, routing.weights
        if kernel is not None:  # One kernel weighs the ids, wherever they came from.
            value = self._launch(kernel, logits, None, ids).weights
            value *= jnp.asarray(self._scale, jnp.float32)
            weights = straight_through(weights, self.settled(value))
        if self.expert_scale is None:
            return Routing(ids, weights)
        slots = self.expert_scale.astype(jnp.float32).at[checked_ids(ids, self.choices)]
        scales = slots.get(mode="fill", fill_value=0, out_sharding=like_leading(ids, ids.ndim))
        return Routing(ids, self.settled(weights * scales))

    @property
    def _scale(self) -> float:
        """On an expert's input, the layer's scale would pass through the nonlinearity."""
        return 1.0 if self.weight_on_input else self.scale

    def _route(self, logits: Float32[Array, "... N"], mask: Mask, ids: Array | None) -> Routing:
        return route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=self.selection_bias,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_score=self.group_score,
            scale=self._scale,
            mask=mask,
            ids=ids,
            sparsemixer=self.sparsemixer,
            backend=self.backend,
        )

    def _invariant_kernel(self, logits: Float32[Array, "... N"]) -> Call | None:
        """The router's kernel, if `batch_invariant` needs it. Off a GPU there may be none."""
        if not self.batch_invariant or not logits.size:
            return None
        selection = Selection(self.top_k, self.num_groups, self.top_groups, self.group_score)
        found = find_router(self.backend, logits, selection)
        if found is not None and self.backend in ("auto", batch_invariance.BACKEND):
            return Call(*found, selection, self.score, bool(self.renormalize), 1)
        if device_of(logits).is_gpu:
            batch_invariance.refuse(
                f"no kernel routes among {self.choices} experts in {self.num_groups} groups",
                "Keep to 1024 experts and 32 groups",
            )
        return None

    def _launch(self, call: Call, logits: Array, bias: Array | None, ids: Array | None) -> Routing:
        routing = route_by_kernel_alone(call, logits, bias, ids, self.token_spec)
        return jax.tree.map(lambda slots: reshard_like(slots, logits, logits.ndim - 1), routing)

    def admit(self, wanted: Routing, mask: Mask) -> tuple[Routing, Int[Array, ""]]:
        """What the capacity leaves of the routing, and the number of slots that it drops."""
        if self.capacity_factor is None:
            return wanted, jnp.zeros((), jnp.int32)
        if not self.identity_experts:
            return apply_capacity(wanted, self.choices, self.capacity_factor, mask=mask)
        # An identity expert costs nothing, so it has no queue.
        is_free = wanted.ids >= self.num_experts
        queued = Routing(jnp.where(is_free, -1, wanted.ids), wanted.weights)
        kept, dropped = apply_capacity(queued, self.choices, self.capacity_factor, mask=mask)
        ids = jnp.where(is_free, wanted.ids, kept.ids)
        return Routing(ids, jnp.where(is_free, wanted.weights, kept.weights)), dropped

    def report(
        self,
        logits: Float32[Array, "... N"],
        mask: Mask,
        wanted: Routing,
        granted: Routing,
        dropped: Int[Array, ""],
    ) -> MoEAux:
        balance = load_balance_loss(logits, wanted, score=self.score, mask=mask)
        return MoEAux(
            routing=granted,
            counts=count_slots(wanted.ids, self.choices),
            dropped=dropped,
            balance_loss=balance,
            sequence_balance_loss=(
                sequence_balance_loss(logits, wanted, score=self.score, mask=mask)
                if logits.ndim > 2
                else balance
            ),
            z_loss=z_loss(logits, mask=mask),
        )
