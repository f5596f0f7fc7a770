"""The layer's router: tokens to logits, logits to a routing, and what `MoEAux` says of both."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from moe_jax.nn.checks import check_sizes
from moe_jax.nn.dense import project_precisely, rms_norm
from moe_jax.nn.state import Entries, Entry, MoEAux
from moe_jax.routing.balance import count_slots, load_balance_loss, sequence_balance_loss, z_loss
from moe_jax.routing.capacity import apply_capacity
from moe_jax.routing.hashing import look_up_experts
from moe_jax.routing.inputs import Mask, checked_routing, rounded
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.routing.scores import Score
from moe_jax.routing.selection import GroupScore, Selection
from moe_jax.routing.sharding import like_leading
from moe_jax.runner.route import route


@dataclasses.dataclass(frozen=True)
class Router:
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
    backend: str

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
        if self.router_norm is not None:
            x = rms_norm(rounded(x), self.router_norm, self.norm_eps) * x.shape[-1] ** -0.5
        logits = project_precisely(x, self.router, self.router_bias)
        if self.logit_cap is None:
            return logits
        return float(self.logit_cap) * jnp.tanh(logits / float(self.logit_cap))

    def choose(
        self,
        logits: Float32[Array, "... N"],
        mask: Mask,
        given: Routing | None,
        token_ids: Int[Array, "..."] | None,
    ) -> Routing:
        """The routing that the tokens ask for, which is the caller's if one is `given`."""
        tokens, table = logits.shape[:-1], self.hash_table
        if given is not None:
            return checked_routing(given, self.choices, mask, logits)
        routing = route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=self.selection_bias,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_score=self.group_score,
            # On an expert's input, the scale would pass through the nonlinearity.
            scale=1.0 if self.weight_on_input else self.scale,
            mask=mask,
            ids=None if table is None else look_up_experts(table, token_ids, tokens),
            sparsemixer=self.sparsemixer,
            backend=self.backend,
        )
        if self.expert_scale is None:
            return routing
        ids = routing.ids
        slots = self.expert_scale.astype(jnp.float32).at[checked_ids(ids, self.choices)]
        scales = slots.get(mode="fill", fill_value=0, out_sharding=like_leading(ids, ids.ndim))
        return Routing(ids, routing.weights * scales)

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
