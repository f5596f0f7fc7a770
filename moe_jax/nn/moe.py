"""The Mixture-of-Experts layer: a router, the routed experts and an optional shared one."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from moe_jax.activation import ActivationLike, as_activation
from moe_jax.experts import Experts
from moe_jax.nn import adapters as adapting
from moe_jax.nn import batch_invariance, checks
from moe_jax.nn.copying import CASTS, LORA, casts_of, quantized_entries, with_entries
from moe_jax.nn.initializers import first_state
from moe_jax.nn.loading import Source, load_layer
from moe_jax.nn.mesh import parallelism
from moe_jax.nn.routed import RoutedExperts
from moe_jax.nn.router import Router
from moe_jax.nn.shared import SharedExpert
from moe_jax.nn.state import part_of
from moe_jax.nn.variables import RouterState
from moe_jax.parallel.axes import EXPERT_AXIS, TENSOR_AXIS
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.quantization import quantize
from moe_jax.routing.capacity import check_capacity_factor
from moe_jax.routing.inputs import Mask
from moe_jax.routing.placement import Placement
from moe_jax.routing.record import Routing
from moe_jax.routing.scores import Score, check_score
from moe_jax.routing.selection import GroupScore, Selection
from moe_jax.routing.sharding import AxisNames, reshard_like
from moe_jax.runner.tuned import TileSettings

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class MoE(nnx.Module):
    """Sends each token of x [..., H] through `top_k` of `num_experts` MLPs and sums the results.

    Args:
        activation, weight_on_input, token_spec, backend: as in `fused_moe`.
        tiles: as in `fused_moe`, for the routed experts. It is a setting, and not saved state.
        score, renormalize, num_groups, top_groups, group_score, sparsemixer: as in `route`.
        scale: multiplies the routed experts' sum, and not the shared expert.
        capacity_factor: as in `apply_capacity`. None drops nothing.
        use_bias: whether the routed experts have biases.
        use_router_bias: whether a trained bias is added to the logits.
        use_selection_bias: whether to keep `route`'s bias, as float32 state that is not trained.
        hash_vocab_size: if not 0, a table with this many rows picks the experts by token id.
        use_router_norm: whether the router reads RMSNorm(x)/√H, with a trained gain.
        logit_cap: if given, the logits become cap·tanh(logits/cap).
        use_expert_scale: whether a trained factor for each expert multiplies its routing weight.
        identity_experts: this many more experts, after the real ones, answer with their input.
        latent_size: if not 0, the routed experts work at this width, between two projections.
        use_latent_norm: whether their sum passes an RMSNorm before it is projected back.
        norm_eps: added to the mean square in both norms.
        shared_size: if not 0, the intermediate size of an expert that every token passes.
        use_shared_gate: whether a learned sigmoid gate scales the shared expert.
        use_shared_bias: whether the shared expert has biases.
        shared_scale: multiplies the shared expert's answer.
        shared_activation: the shared expert's own. None means `activation`.
        scheme: as in `fused_moe`: the routed and the shared experts are trained through rounding.
        batch_invariant: whether a token must get the same bits in any batch, replayed or not and
            under `jax.grad` too, on the `mosaic` backend. Other GPU backends are then refused.
        dtype: of the computation and the output. None means x's.
        param_dtype: of the parameters.
        kernel_init, bias_init: as in `nnx.Linear`, called for each expert's matrices in turn.
        mesh: if given, the routed experts are made and run across it, and the rest is replicated.
        axis, tensor_axis, fsdp_axis, dispatch, chunks: as in `expert_parallel`. They need a mesh.
            An axis may be given by a logical name, under `nnx.logical_axis_rules`.
    """

    # The state. Each part's `entries` has the shapes.
    router: nnx.Param
    router_bias: nnx.Param | None
    router_norm: nnx.Param | None
    expert_scale: nnx.Param | None
    selection_bias: RouterState | None
    hash_table: RouterState | None
    w13: nnx.Variable
    w2: nnx.Variable
    b13: nnx.Param | None
    b2: nnx.Param | None
    latent_in: nnx.Param | None
    latent_norm: nnx.Param | None
    latent_out: nnx.Param | None
    physical_to_logical: RouterState | None
    logical_to_physical: RouterState | None
    copies: RouterState | None
    shared_w13: nnx.Variable | None
    shared_w2: nnx.Variable | None
    shared_b13: nnx.Param | None
    shared_b2: nnx.Param | None
    shared_gate: nnx.Param | None
    w13_cast: nnx.Variable | None
    w2_cast: nnx.Variable | None
    shared_w13_cast: nnx.Variable | None
    shared_w2_cast: nnx.Variable | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationLike = "silu",
        score: Score = "softmax",
        renormalize: bool = True,
        num_groups: int = 1,
        top_groups: int = 1,
        group_score: GroupScore | None = None,
        sparsemixer: float | None = None,
        scale: float = 1.0,
        weight_on_input: bool = False,
        capacity_factor: float | None = None,
        use_bias: bool = False,
        use_router_bias: bool = False,
        use_selection_bias: bool = False,
        hash_vocab_size: int = 0,
        use_router_norm: bool = False,
        logit_cap: float | None = None,
        use_expert_scale: bool = False,
        identity_experts: int = 0,
        latent_size: int = 0,
        use_latent_norm: bool = False,
        norm_eps: float = 1e-6,
        shared_size: int = 0,
        use_shared_gate: bool = False,
        use_shared_bias: bool = False,
        shared_scale: float = 1.0,
        shared_activation: ActivationLike | None = None,
        scheme: str | None = None,
        batch_invariant: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        token_spec: PartitionSpec | None = None,
        backend: str = "auto",
        tiles: TileSettings = None,
        mesh: Mesh | None = None,
        axis: AxisNames = EXPERT_AXIS,
        tensor_axis: str | None = TENSOR_AXIS,
        fsdp_axis: AxisNames = None,
        dispatch: str | Dispatcher = "normal",
        chunks: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        checks.check_sizes(
            1, hidden_size=hidden_size, intermediate_size=intermediate_size, num_experts=num_experts
        )
        checks.check_sizes(0, identity_experts=identity_experts)
        checks.check_rngs(rngs)
        checks.check_float_dtype("param_dtype", param_dtype)
        checks.check_call_settings(dtype, backend, tiles, scheme)
        checks.check_numbers(0, norm_eps=norm_eps)
        checks.check_numbers(-math.inf, shared_scale=shared_scale)
        if logit_cap is not None:
            checks.check_numbers(0, logit_cap=logit_cap)
        if capacity_factor is not None:
            check_capacity_factor(capacity_factor)
        check_score(score, sparsemixer)

        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.identity_experts, self.top_k = num_experts, identity_experts, top_k
        self.activation, self.weight_on_input = as_activation(activation), weight_on_input
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.num_groups, self.top_groups, self.group_score = num_groups, top_groups, group_score
        self.sparsemixer, self.logit_cap, self.norm_eps = sparsemixer, logit_cap, norm_eps
        self.capacity_factor, self.shared_scale = capacity_factor, shared_scale
        self.shared_activation = (
            None if shared_activation is None else as_activation(shared_activation)
        )
        self.dtype, self.param_dtype, self.scheme = dtype, param_dtype, scheme
        self.token_spec, self.backend, self.tiles = token_spec, backend, tiles
        on_mesh = parallelism(mesh, axis, tensor_axis, dispatch, chunks, fsdp_axis)
        self.parallelism, self.batch_invariant = on_mesh, batch_invariant
        self.lora_scale = self.shared_lora_scale = None

        entries = Router.entries(
            hidden_size,
            num_experts + identity_experts,
            Selection(top_k, num_groups, top_groups, group_score),
            use_bias=use_router_bias,
            use_norm=use_router_norm,
            use_expert_scale=use_expert_scale,
            use_selection_bias=use_selection_bias,
            hash_vocab_size=hash_vocab_size,
        )
        entries |= RoutedExperts.entries(
            hidden_size,
            intermediate_size,
            num_experts,
            on_mesh,
            gated=self.activation.gated,
            use_bias=use_bias,
            latent_size=latent_size,
            use_latent_norm=use_latent_norm,
        )
        entries |= SharedExpert.entries(
            hidden_size,
            shared_size,
            gated=(self.shared_activation or self.activation).gated,
            use_bias=use_shared_bias,
            use_gate=use_shared_gate,
        )
        batch_invariance.check_settings(self)
        state = first_state(entries, kernel_init, bias_init, param_dtype, on_mesh, rngs)
        for name, variable in (state | dict.fromkeys([*CASTS, *LORA])).items():
            setattr(self, name, variable)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: Source,
        *,
        layer: int,
        revision: str | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype | None = None,
        adapter: Source | Sequence[Source] | None = None,
        batch_invariant: bool = False,
        backend: str = "auto",
        tiles: TileSettings = None,
        mesh: Mesh | None = None,
        **mesh_options: Any,
    ) -> Self:
        """Load the MoE block of one layer of a Hugging Face safetensors checkpoint.

        Args:
            folder_or_hub_id: from the Hub, only the files that this layer needs are fetched.
            layer: the layer's number in the model, from 0, dense layers included.
            revision: a branch, tag or commit of a Hub id. None means its main branch.
            dtype: of the computation. None means x's.
            param_dtype: of the parameters. None means `dtype` or, without one, as they are stored.
                Either way quantised experts stay quantised, and the router is never narrowed.
            adapter: the folder or Hub id of a PEFT LoRA adapter, or a list of them to choose from
                with `adapter_ids`. The factors keep their stored dtype, or take `param_dtype`.
            batch_invariant: as in the constructor.
            backend, tiles: as in `fused_moe`.
            mesh: if given, each process reads only its own devices' experts, a few at a time.
            mesh_options: the layer's `axis`, `tensor_axis`, `fsdp_axis`, `dispatch` and `chunks`.
        """
        checks.check_keywords(MoE.from_pretrained, mesh_options, passed_to=parallelism)
        on_mesh = parallelism(mesh, **mesh_options)
        files = folder_or_hub_id, layer, revision, adapter
        settings: dict[str, Any] = {"dtype": dtype, "backend": backend, "tiles": tiles}
        return load_layer(cls, *files, param_dtype, on_mesh, batch_invariant, **settings)

    def quantized(self, scheme: str, *, shared: bool = True, **options: Any) -> Self:
        """A copy of the layer whose experts' matrices are quantised, and so frozen.

        Args:
            scheme, options: as in `quantize`. Static `input_scales` are the routed experts' only.
            shared: whether the shared expert, if there is one, is quantised too.
        """
        checks.check_keywords(MoE.quantized, options, passed_to=quantize)
        layer = with_entries(self, quantized_entries(self, scheme, shared, **options))
        layer.scheme = None
        return layer

    def dequantized(self) -> Self:
        """A copy of the layer whose quantised matrices are parameters again, of `param_dtype`."""
        routed, shared = part_of(self, RoutedExperts), part_of(self, SharedExpert)
        return with_entries(
            self, routed.dequantized(self.param_dtype) | shared.dequantized(self.param_dtype)
        )

    def with_placement(self, placement: Placement | None) -> Self:
        """A copy of the layer that holds the placement's physical experts, and routes to them.

        Ids and `MoEAux.counts` stay logical. None gives the logical experts in order again.
        """
        return adapting.with_placement(self, placement)

    def with_lora(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        adapters: int | None = None,
        param_dtype: Dtype = jnp.float32,
        rngs: nnx.Rngs,
    ) -> Self:
        """A copy whose routed and shared experts have `nnx.LoRAParam` factors, with b's of zeros.

        Args:
            alpha: the updates are scaled by alpha / rank. None means a scale of 1.
            adapters: if given, the copy holds this many, and is called with `adapter_ids`.
            param_dtype: of the factors.
        """
        drawn = adapting.first_adapters(self, rank, alpha, adapters, param_dtype, rngs)
        return adapting.with_adapters(self, drawn)

    def with_adapter(self, index: int | None) -> Self:
        """A copy with just this one of the layer's adapters or, given None, with no factors."""
        return adapting.with_adapters(self, adapting.one_adapter(self, index))

    def merged(self) -> Self:
        """A copy with the updates added to the experts. Quantised ones become floats, and warn."""
        return adapting.merged(self, self.param_dtype)

    def prepared(self) -> Self:
        """A copy with the same parameters, and the experts' float32 matrices cast to `dtype`.

        With a `scheme`, they are rounded to it instead. Calls compute with the casts, and gradients
        reach the parameters. The casts do not follow an update: call this once for each optimiser
        step, outside the loop over micro-batches.
        """
        return with_entries(self, casts_of(self))

    @property
    def placement(self) -> Placement | None:
        """Where `with_placement` put the experts, as `move_experts` and `sum_copies` take it."""
        return part_of(self, RoutedExperts).placement

    @property
    def experts(self) -> Experts:
        """The routed experts' weights, as `fused_moe` takes them."""
        return part_of(self, RoutedExperts).experts

    def __call__(
        self,
        x: Float[Array, "... H"],
        *,
        mask: Mask = None,
        routing: Routing | None = None,
        ids: Int[Array, "... k"] | None = None,
        adapter_ids: Int[Array, "..."] | None = None,
        token_ids: Int[Array, "..."] | None = None,
        router_input: Float[Array, "... H"] | None = None,
        return_aux: bool = False,
    ) -> Any:
        """The layer's output y [..., H], or (y, `MoEAux`) with `return_aux`.

        Args:
            x: the tokens.
            mask: False on padding, whose output is zero.
            routing: ids and weights to use as they are, in place of the router's, which then get
                no gradient.
            ids: the experts to use, which the router still weighs, and so learns from. A token
                whose ids are all negative is routed as usual.
            adapter_ids: which of the layer's adapters each token takes, or -1 for none.
            token_ids: needed by a layer with a hash table. Other layers have no use for them.
            router_input: what the router reads in place of x.
            return_aux: whether to report the routing, the load and the balance losses.
        """
        x = seen = checks.checked_input("x", x, self.hidden_size, self.dtype, mask)
        if router_input is not None:
            checks.check_same_shape(x, router_input)
            seen = checks.checked_input("router_input", router_input, x.shape[-1], self.dtype, mask)
            seen = reshard_like(seen, x, x.ndim - 1)
        router, routed = part_of(self, Router), part_of(self, RoutedExperts)
        shared, updates = part_of(self, SharedExpert), adapting.adapters_of(self)
        adapter_ids = adapting.checked_ids(updates, x, adapter_ids)
        if self.batch_invariant:
            adapting.check_batch_invariance(self, x)
            x, seen = router.settled(x), router.settled(seen)
        logits = router.logits(seen)
        wanted = router.choose(logits, mask, routing, ids, token_ids)
        granted, dropped = router.admit(wanted, mask)
        y, lost = routed(x, granted, updates.routed, adapter_ids)
        if self.shared_w13 is not None:
            y = y.astype(jnp.float32) + shared(x, mask, updates.shared, adapter_ids)
        y = router.settled(y.astype(x.dtype))
        if not return_aux:
            return y
        return y, router.report(logits, mask, wanted, granted, dropped + lost)
