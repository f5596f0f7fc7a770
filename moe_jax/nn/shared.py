"""The layer's shared expert: an MLP that every token passes."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from moe_jax.activation import Activation, activate, as_activation
from moe_jax.experts import Experts, Matrices, as_cast
from moe_jax.lora import LoRA
from moe_jax.nn.checks import check_sizes
from moe_jax.nn.dense import Dense, add_bias, project
from moe_jax.nn.state import Entries, Entry, with_casts
from moe_jax.quant.array import QuantizedArray
from moe_jax.quantization import quantize
from moe_jax.routing.inputs import Mask, without_padding
from moe_jax.routing.record import Routing
from moe_jax.runner.fused import fused_moe


@dataclasses.dataclass(frozen=True)
class SharedExpert(Dense):
    """A part of `MoE`: each field is the layer's attribute of that name. S is its `shared_size`."""

    shared_w13: Any  # [*parts, S, H], an array or a `QuantizedArray`.
    shared_w2: Any  # [H, S], likewise.
    shared_w13_cast: Matrices | None
    shared_w2_cast: Matrices | None
    shared_b13: Float[Array, "*parts S"] | None
    shared_b2: Float[Array, " H"] | None
    shared_gate: Float[Array, "1 H"] | None
    shared_scale: float
    shared_activation: Activation | None
    activation: Activation
    scheme: str | None

    @staticmethod
    def entries(
        hidden_size: int, size: int, *, gated: bool, use_bias: bool, use_gate: bool
    ) -> Entries:
        check_sizes(0, shared_size=size)
        if (use_gate or use_bias) and not size:
            setting = "use_shared_gate" if use_gate else "use_shared_bias"
            raise ValueError(f"{setting}=True needs a shared expert: give a shared_size.")
        inner = (2, size) if gated else (size,)
        return {
            "shared_w13": Entry("matrices", (*inner, hidden_size)) if size else None,
            "shared_w2": Entry("matrices", (hidden_size, size)) if size else None,
            "shared_b13": Entry("biases", inner) if use_bias else None,
            "shared_b2": Entry("biases", (hidden_size,)) if use_bias else None,
            "shared_gate": Entry("matrices", (1, hidden_size)) if use_gate else None,
        }

    @property
    def experts(self) -> Experts:
        """The weights as a stack of one expert."""
        return _stacked(self._lone)

    @property
    def nonlinearity(self) -> Activation:
        return as_activation(self.shared_activation or self.activation)

    def quantized(self, scheme: str, **options: Any) -> dict[str, Matrices]:
        """The entries of the state that quantising replaces."""
        options.pop("input_scales", None)  # They were measured on the routed experts.
        lone = jax.tree.map(lambda leaf: leaf[0], quantize(self.experts, scheme, **options))
        return {"shared_w13": lone.w13, "shared_w2": lone.w2}

    def dequantized(self, dtype: DTypeLike) -> dict[str, Matrices]:
        both = {"shared_w13": self.shared_w13, "shared_w2": self.shared_w2}
        frozen = {name: a for name, a in both.items() if isinstance(a, QuantizedArray)}
        return {name: matrices.to_dense(dtype) for name, matrices in frozen.items()}

    @jax.named_scope("shared_expert")
    def __call__(
        self,
        x: Float[Array, "... H"],
        mask: Mask,
        lora: LoRA | None,
        adapter_ids: Int[Array, "..."] | None,
    ) -> Float32[Array, "... H"]:
        """The MLP, computed in x's dtype, times its scale and σ(x·gate) if there is a gate."""
        adapter_ids = None if lora is None else adapter_ids
        if self._lone.scheme or self.scheme or self.batch_invariant or adapter_ids is not None:
            y = self._by_backend(x, lora, adapter_ids)
        else:
            y = self._dense(x, lora)
        if self.shared_gate is not None:
            gate = jax.nn.sigmoid(self.project(x, self.shared_gate.astype(x.dtype)))
            y = self.settled(y * self.settled(gate))
        if self.shared_scale != 1:
            y = self.settled(y * float(self.shared_scale))
        has_biases = self.shared_b13 is not None or self.shared_b2 is not None
        return without_padding(y, mask) if has_biases else y  # Padding is zeros in x.

    def _dense(self, x: Float[Array, "... H"], lora: LoRA | None) -> Float32[Array, "... H"]:
        lone = with_casts(self._lone, self._casts, x.dtype, None)
        w13, w2 = (cast(Array, as_cast(it)).astype(x.dtype) for it in (lone.w13, lone.w2))
        lora = jax.tree.map(lambda factor: factor[0].astype(x.dtype), lora)

        def update(rows: Array, a: Array, b: Array, scale: float) -> Float32[Array, "... N"]:
            return scale * project(project(rows, a).astype(x.dtype), b)

        def first(part: Any) -> Float32[Array, "... S"]:
            h = project(x, w13[part])
            if lora is not None:
                a = lora.up_a[part] if lora.up_a.ndim == 3 else lora.up_a
                h += update(x, a, lora.up_b[part], lora.scale)
            return add_bias(h, None if self.shared_b13 is None else self.shared_b13[part])

        parts = [first(0), first(1)] if self.nonlinearity.gated else [first(...)]
        hidden = activate(self.nonlinearity, parts).astype(x.dtype)
        y = project(hidden, w2)
        if lora is not None:
            y += update(hidden, lora.down_a, lora.down_b, lora.scale)
        return add_bias(y, self.shared_b2)

    def _by_backend(
        self, x: Float[Array, "... H"], lora: LoRA | None, adapter_ids: Array | None
    ) -> Float32[Array, "... H"]:
        """As a routed layer, which reads codes, sorts by adapter and can be batch-invariant."""
        column = x[..., :1]
        routing = Routing(jnp.zeros_like(column, jnp.int32), jnp.ones_like(column, jnp.float32))
        options: dict[str, Any] = {"token_spec": self.token_spec, "backend": self.backend}
        options |= {"activation": self.nonlinearity, "lora": lora, "adapter_ids": adapter_ids}
        experts = with_casts(self.experts, _stacked(self._casts), x.dtype, self.scheme)
        return fused_moe(x, routing, experts, **options).astype(jnp.float32)

    @property
    def _lone(self) -> Experts:
        return Experts(self.shared_w13, self.shared_w2, self.shared_b13, self.shared_b2)

    @property
    def _casts(self) -> tuple[Matrices | None, Matrices | None]:
        return self.shared_w13_cast, self.shared_w2_cast


def _stacked(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)
