"""The Mixture-of-Experts layer: a router, the routed experts and an optional shared one."""

import functools
import os
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation, as_activation
from moe_jax.checkpoints.layer import ROUTED, read_layer
from moe_jax.experts import Experts, Matrices
from moe_jax.nn import initializers
from moe_jax.nn.checks import (
    check_float_dtype,
    check_keywords,
    check_rngs,
    check_sizes,
    checked_input,
)
from moe_jax.nn.dense import quantized_shared_expert, router_logits, shared_expert
from moe_jax.nn.mesh import parallelism, replicate, routed_shardings
from moe_jax.nn.state import MoEAux, QuantizedWeights, RouterState
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layer import expert_parallel
from moe_jax.parallel.weights import TENSOR_AXIS
from moe_jax.quant.array import QuantizedArray
from moe_jax.quantization import quantize
from moe_jax.routing.balance import count_slots, load_balance_loss, sequence_balance_loss, z_loss
from moe_jax.routing.capacity import apply_capacity, check_capacity_factor
from moe_jax.routing.hashing import look_up_experts
from moe_jax.routing.inputs import Mask, checked_routing, without_padding
from moe_jax.routing.record import Routing
from moe_jax.routing.scores import Score, check_score
from moe_jax.routing.selection import GroupScore, Selection
from moe_jax.runner.fused import fused_moe
from moe_jax.runner.registry import check_backend_name
from moe_jax.runner.route import route
from moe_jax.runner.tuned import TileSettings, check_tiles

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class MoE(nnx.Module):
    """Sends each token of x [..., H] through `top_k` of `num_experts` MLPs and sums the results.

    Args:
        activation, weight_on_input, token_spec, backend: as in `fused_moe`.
        tiles: as in `fused_moe`, for the routed experts. It is a setting, and not saved state.
        score, renormalize, num_groups, top_groups, group_score: as in `route`.
        scale: multiplies the routed experts' sum, and not the shared expert.
        capacity_factor: as in `apply_capacity`. None drops nothing.
        use_bias: whether the routed experts have biases.
        use_router_bias: whether a trained bias is added to the logits.
        use_selection_bias: whether to keep `route`'s bias, as float32 state that is not trained.
        hash_vocab_size: if not 0, a table with this many rows picks the experts by token id.
        shared_size: if not 0, the intermediate size of an expert that every token passes.
        use_shared_gate: whether a learned sigmoid gate scales the shared expert.
        dtype: of the computation and the output. None means x's.
        param_dtype: of the parameters.
        kernel_init, bias_init: as in `nnx.Linear`, called for each expert's matrices in turn.
        mesh: if given, the routed experts are made and run across it, and the rest is replicated.
        axis, tensor_axis, dispatch, chunks: as in `expert_parallel`. They need a mesh.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation = "silu",
        score: Score = "softmax",
        renormalize: bool = True,
        num_groups: int = 1,
        top_groups: int = 1,
        group_score: GroupScore | None = None,
        scale: float = 1.0,
        weight_on_input: bool = False,
        capacity_factor: float | None = None,
        use_bias: bool = False,
        use_router_bias: bool = False,
        use_selection_bias: bool = False,
        hash_vocab_size: int = 0,
        shared_size: int = 0,
        use_shared_gate: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        token_spec: PartitionSpec | None = None,
        backend: str = "auto",
        tiles: TileSettings = None,
        mesh: Mesh | None = None,
        axis: str = "expert",
        tensor_axis: str | None = TENSOR_AXIS,
        dispatch: str | Dispatcher = "normal",
        chunks: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(
            1, hidden_size=hidden_size, intermediate_size=intermediate_size, num_experts=num_experts
        )
        check_sizes(0, shared_size=shared_size, hash_vocab_size=hash_vocab_size)
        Selection(top_k, num_groups, top_groups, group_score).check(num_experts)
        check_score(score)
        check_rngs(rngs)
        check_backend_name(backend)
        check_tiles(tiles)
        check_float_dtype("param_dtype", param_dtype)
        if dtype is not None:
            check_float_dtype("dtype", dtype)
        if capacity_factor is not None:
            check_capacity_factor(capacity_factor)
        if use_shared_gate and not shared_size:
            raise ValueError("use_shared_gate=True needs a shared expert: give a shared_size.")
        if hash_vocab_size and (use_selection_bias or num_groups != 1):
            raise ValueError(
                "A hash table fixes the choice, so it takes no selection bias or groups."
            )

        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.top_k = num_experts, top_k
        self.activation, self.weight_on_input = as_activation(activation), weight_on_input
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.num_groups, self.top_groups, self.group_score = num_groups, top_groups, group_score
        self.capacity_factor = capacity_factor
        self.dtype, self.param_dtype = dtype, param_dtype
        self.token_spec, self.backend, self.tiles = token_spec, backend, tiles
        self.parallelism = on_mesh = parallelism(mesh, axis, tensor_axis, dispatch, chunks)

        def param(draw: Any, init: Initializer, *shape: int, on: Any = None) -> nnx.Param:
            value = draw(init, rngs.params(), shape, param_dtype, on)
            return nnx.Param(replicate(value, on_mesh) if on is None else value)

        def state(value: Array) -> RouterState:
            return RouterState(replicate(value, on_mesh))

        kernel = functools.partial(param, initializers.matrices, kernel_init)
        bias = functools.partial(param, initializers.vectors, bias_init)

        # These names and shapes are the layout of the saved state. Matrices are [outputs, inputs].
        parts = (2,) if self.activation.gated else ()
        w13 = (num_experts, *parts, intermediate_size, hidden_size)
        w2 = (num_experts, hidden_size, intermediate_size)
        places = routed_shardings(w13, w2, on_mesh)
        self.router = kernel(num_experts, hidden_size)
        self.w13, self.w2 = kernel(*w13, on=places["w13"]), kernel(*w2, on=places["w2"])
        self.b13 = bias(*w13[:-1], on=places["b13"]) if use_bias else None
        self.b2 = bias(*w2[:-1], on=places["b2"]) if use_bias else None
        self.router_bias = bias(num_experts) if use_router_bias else None
        self.shared_w13 = kernel(*parts, shared_size, hidden_size) if shared_size else None
        self.shared_w2 = kernel(hidden_size, shared_size) if shared_size else None
        self.shared_gate = kernel(1, hidden_size) if use_shared_gate else None
        self.selection_bias = (
            state(jnp.zeros(num_experts, jnp.float32)) if use_selection_bias else None
        )
        self.hash_table = (
            state(initializers.hash_table(rngs.params(), hash_vocab_size, num_experts, top_k))
            if hash_vocab_size
            else None
        )

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        layer: int,
        revision: str | None = None,
        dtype: Dtype | None = None,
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
            dtype: of the parameters and the computation. None keeps the parameters as stored
                and computes in x's dtype. Quantised experts stay quantised either way.
            backend, tiles: as in `fused_moe`.
            mesh: if given, each process reads only its own devices' experts, a rank at a time.
            mesh_options: the layer's `axis`, `tensor_axis`, `dispatch` and `chunks`.
        """
        check_keywords(MoE.from_pretrained, mesh_options, passed_to=parallelism)
        on_mesh = parallelism(mesh, **mesh_options)
        check_backend_name(backend)
        check_tiles(tiles)
        if dtype is not None:
            check_float_dtype("dtype", dtype)
        assemble = on_mesh.read if on_mesh else None
        spec, arrays = read_layer(folder_or_hub_id, layer, dtype, assemble, revision)
        typical: Any = arrays["router" if isinstance(arrays["w13"], QuantizedArray) else "w13"]
        settings: dict[str, Any] = dict(vars(spec), dtype=dtype, param_dtype=typical.dtype)
        settings |= {"backend": backend, "tiles": tiles}
        module = nnx.eval_shape(lambda: cls(**settings, rngs=nnx.Rngs(0)))
        module.parallelism = on_mesh
        for name, array in arrays.items():
            placed: Any = array if on_mesh and name in ROUTED else replicate(array, on_mesh)
            module._store(name, placed)
        return module

    def quantized(self, scheme: str, *, shared: bool = True, **options: Any) -> Self:
        """A copy of the layer whose experts' matrices are quantised, and so frozen.

        Args:
            scheme, options: as in `quantize`. Static `input_scales` are the routed experts' only.
            shared: whether the shared expert, if there is one, is quantised too.
        """
        check_keywords(MoE.quantized, options, passed_to=quantize)
        layer, on_mesh = nnx.clone(self), self.parallelism
        convert: Any = functools.partial(quantize, scheme=scheme, **options)
        routed = on_mesh.quantize(convert, self.experts) if on_mesh else convert(self.experts)
        layer._store("w13", routed.w13)
        layer._store("w2", routed.w2)
        if shared and self.shared_w13 is not None:
            options.pop("input_scales", None)
            lone = Experts(_value(self.shared_w13)[None], _value(self.shared_w2)[None])
            lone = jax.tree.map(lambda leaf: leaf[0], quantize(lone, scheme, **options))
            layer._store("shared_w13", lone.w13)
            layer._store("shared_w2", lone.w2)
        return layer

    def _store(self, name: str, value: Matrices) -> None:
        if isinstance(value, QuantizedArray):
            setattr(self, name, QuantizedWeights(value))
        else:
            getattr(self, name).set_value(value)

    @property
    def experts(self) -> Experts:
        """The routed experts' weights, as `fused_moe` takes them."""
        return Experts(*map(_value, (self.w13, self.w2, self.b13, self.b2)))

    def __call__(
        self,
        x: Float[Array, "... H"],
        *,
        mask: Mask = None,
        routing: Routing | None = None,
        token_ids: Int[Array, "..."] | None = None,
        return_aux: bool = False,
    ) -> Any:
        """The layer's output y [..., H], or (y, `MoEAux`) with `return_aux`.

        Args:
            x: the tokens.
            mask: False on padding, whose output is zero.
            routing: ids and weights to use as they are, in place of the router's.
            token_ids: needed by a layer with a hash table. Other layers have no use for them.
            return_aux: whether to report the routing, the load and the balance losses.
        """
        x = checked_input(x, self.hidden_size)
        x = without_padding(x if self.dtype is None else x.astype(self.dtype), mask)
        logits = router_logits(x, self.router[...], _value(self.router_bias))
        if routing is None:
            wanted = self._route(logits, mask, token_ids)
        else:
            wanted = checked_routing(routing, self.num_experts, mask, x.shape[:-1])
        granted, dropped = wanted, jnp.zeros((), jnp.int32)
        if self.capacity_factor is not None:
            granted, dropped = apply_capacity(
                wanted, self.num_experts, self.capacity_factor, mask=mask
            )
        y, lost = self._apply_experts(x, granted)
        if not return_aux:
            return y
        balance = load_balance_loss(logits, wanted, score=self.score, mask=mask)
        return y, MoEAux(
            routing=granted,
            counts=count_slots(wanted.ids, self.num_experts),
            dropped=dropped + lost,
            balance_loss=balance,
            sequence_balance_loss=(
                sequence_balance_loss(logits, wanted, score=self.score, mask=mask)
                if x.ndim > 2
                else balance
            ),
            z_loss=z_loss(logits, mask=mask),
        )

    def _route(
        self, logits: Float[Array, "... E"], mask: Mask, token_ids: Int[Array, "..."] | None
    ) -> Routing:
        table = _value(self.hash_table)
        return route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=_value(self.selection_bias),
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_score=self.group_score,
            # On an expert's input, the scale would pass through the nonlinearity.
            scale=1.0 if self.weight_on_input else self.scale,
            mask=mask,
            ids=None if table is None else look_up_experts(table, token_ids, logits.shape[:-1]),
            backend=self.backend,
        )

    def _apply_experts(self, x: Float[Array, "... H"], routing: Routing) -> tuple[Array, Any]:
        """The output, and the slots lost to a dispatcher's capacity."""
        options: dict[str, Any] = {
            "activation": self.activation,
            "token_spec": self.token_spec,
            "backend": self.backend,
        }
        run = functools.partial(fused_moe, **options)
        options |= {"weight_on_input": self.weight_on_input, "tiles": self.tiles}
        if self.parallelism is None:
            y, lost = fused_moe(x, routing, self.experts, **options), 0
        else:
            options |= vars(self.parallelism)
            y, aux = expert_parallel(x, routing, self.experts, return_aux=True, **options)
            lost = aux.dropped
        if self.weight_on_input:
            y = self.scale * y.astype(jnp.float32)
        w13, w2, gate = map(_value, (self.shared_w13, self.shared_w2, self.shared_gate))
        with jax.named_scope("shared_expert"):
            if isinstance(w13, QuantizedArray):
                y = y + quantized_shared_expert(x, w13, w2, gate, run)
            elif w13 is not None:
                y = y + shared_expert(x, w13, w2, gate, self.activation)
        return y.astype(x.dtype), lost


def _value(variable: nnx.Variable | None) -> Any:
    return None if variable is None else variable.get_value()
