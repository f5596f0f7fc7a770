"""Granite 3.1 1b-a400m in Flax NNX, with `moe_jax.MoE` as its MoE layers.

    model = Granite()
    model.generate("The capital of France is", max_new_tokens=8)
    model.quantized("int4_w4a16").generate("The capital of France is", max_new_tokens=8)
    logits, routings = model(model.encode("One sequence at a time."))

Axes: T tokens, S places in the cache, H model width, V vocabulary, N heads, D head width.
"""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Float, Int
from safetensors import safe_open
from tokenizers import Tokenizer

from moe_jax import MoE, Routing

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Cache = Float[Array, "2 S N D"]  # One layer's keys, then its values.


@dataclasses.dataclass(frozen=True)
class Config:
    """The entries of config.json that the model needs outside its MoE layers."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    eos_token_id: int

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = json.loads(path.read_bytes())
        return cls(**{field.name: entries[field.name] for field in dataclasses.fields(cls)})

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def _rms_norm(x: Float[Array, "T H"], gain: Float[Array, " H"], eps: float) -> Float[Array, "T H"]:
    wide = x.astype(jnp.float32)
    return gain * (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps)).astype(x.dtype)


def _rotary(
    x: Float[Array, "T N D"], positions: Int[Array, " T"], theta: float
) -> Float[Array, "T N D"]:
    """Turn each pair (i, i + D/2) of a head by an angle that grows with the position."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-jnp.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:].astype(jnp.float32)) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1).astype(x.dtype)


class Block(nnx.Module):
    """Grouped-query attention, then the MoE layer, each added to the residual stream."""

    def __init__(self, config: Config, read: Callable[[str], nnx.Param], moe: MoE) -> None:
        self.config, self.moe = config, moe
        self.attention_gain = read("input_layernorm")
        self.moe_gain = read("post_attention_layernorm")
        # Matrices are [outputs, inputs], as stored.
        self.wq, self.wk, self.wv, self.wo = (read(f"self_attn.{name}_proj") for name in "qkvo")

    # One compilation serves every layer, since they differ only in their arrays.
    @jax.jit
    def __call__(
        self, x: Float[Array, "T H"], cache: Cache, start: int
    ) -> tuple[Float[Array, "T H"], Cache, Routing]:
        eps, multiplier = self.config.rms_norm_eps, self.config.residual_multiplier
        y, cache = self._attend(_rms_norm(x, self.attention_gain[...], eps), cache, start)
        x += multiplier * y
        y, aux = self.moe(_rms_norm(x, self.moe_gain[...], eps), return_aux=True)
        return x + multiplier * y, cache, aux.routing

    def _attend(
        self, x: Float[Array, "T H"], cache: Cache, start: int
    ) -> tuple[Float[Array, "T H"], Cache]:
        config, positions = self.config, start + jnp.arange(len(x))
        q, k, v = (
            (x @ w[...].T).reshape(len(x), -1, config.head_size)
            for w in (self.wq, self.wk, self.wv)
        )
        q, k = (_rotary(heads, positions, config.rope_theta) for heads in (q, k))
        cache = cache.at[:, positions].set(jnp.stack([k, v]))
        # The causal mask also hides the places in the cache that are not yet written.
        visible = jnp.arange(cache.shape[1]) <= positions[:, None]
        y = jax.nn.dot_product_attention(q, *cache, mask=visible, scale=config.attention_multiplier)
        return y.reshape(x.shape) @ self.wo[...].T, cache


class Granite(nnx.Module):
    """The published model and its tokenizer. The first use downloads 2.7 GB.

    Args:
        dtype: of the parameters and the computation.
        backend: as in `moe_jax.fused_moe`.
        depth: if given, only the first layers are loaded, which is enough to try code out.
    """

    def __init__(
        self, dtype: Dtype = jnp.bfloat16, backend: str = "auto", depth: int | None = None
    ) -> None:
        self.config = config = Config.read(Path(hf_hub_download(MODEL, "config.json")))
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        # From tokenizers 1.0 on, only a compiled one encodes. transformers still installs 0.x.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        with safe_open(hf_hub_download(MODEL, "model.safetensors"), "flax") as tensors:

            def read(name: str) -> nnx.Param:
                return nnx.Param(tensors.get_tensor(f"model.{name}.weight").astype(dtype))

            def block(number: int) -> Block:
                moe = MoE.from_pretrained(MODEL, layer=number, dtype=dtype, backend=backend)
                return Block(config, lambda name: read(f"layers.{number}.{name}"), moe)

            self.embedding, self.final_gain = read("embed_tokens"), read("norm")
            self.blocks = nnx.List(map(block, range(depth or config.num_hidden_layers)))

    def encode(self, text: str) -> Int[Array, " T"]:
        """The text's token ids. `model.tokenizer.decode` turns a list of them back into text."""
        return jnp.array(self.tokenizer.encode(text).ids, jnp.int32)

    def __call__(self, tokens: Int[Array, " T"]) -> tuple[Float[Array, "T V"], list[Routing]]:
        """The float32 logits of the token after each one, and every layer's routing [T, K]."""
        x, _, routings = self._run(tokens, self._empty_caches(len(tokens)), 0)
        return self._logits(x), routings

    def before(self, layer: int, tokens: Int[Array, " T"]) -> Float[Array, "T H"]:
        """The residual stream as it enters this layer. `onwards` does the rest."""
        return self._through(self.blocks[:layer], self._embed(tokens))

    def onwards(self, layer: int, x: Float[Array, "T H"]) -> Float[Array, "T V"]:
        """The float32 logits, from the residual stream that enters this layer."""
        return self._logits(self._through(self.blocks[layer:], x))

    def generate(self, prompt: str, max_new_tokens: int = 32) -> str:
        """The greedy continuation of `prompt`, without it, up to the end-of-text token."""
        tokens, start, new = self.encode(prompt), 0, []
        # Caches come in few sizes, so that most prompts share the compiled one-token step.
        caches = self._empty_caches(-(-(len(tokens) + max_new_tokens) // 128) * 128)
        for _ in range(max_new_tokens):
            x, caches, _ = self._run(tokens, caches, start)
            start += len(tokens)
            tokens = self._logits(x[-1:]).argmax(-1)
            if tokens.item() == self.config.eos_token_id:
                break
            new.append(tokens.item())
        return self.tokenizer.decode(new, skip_special_tokens=False)

    def quantized(self, scheme: str, **options: Any) -> Self:
        """A copy with its experts quantised, as by `MoE.quantized`. The rest stays in floats."""
        model = nnx.clone(self)
        for block in model.blocks:
            block.moe = block.moe.quantized(scheme, **options)
        return model

    def _empty_caches(self, size: int) -> list[Cache]:
        shape = (2, size, self.config.num_key_value_heads, self.config.head_size)
        return [jnp.zeros(shape, self.embedding.dtype)] * len(self.blocks)

    def _embed(self, tokens: Int[Array, " T"]) -> Float[Array, "T H"]:
        if not len(tokens):
            raise ValueError("Granite needs at least one token. Is the text empty?")
        return self.embedding[tokens] * self.config.embedding_multiplier

    def _through(self, blocks: list[Block], x: Float[Array, "T H"]) -> Float[Array, "T H"]:
        for block, cache in zip(blocks, self._empty_caches(len(x)), strict=False):
            x = block(x, cache, 0)[0]
        return x

    def _run(
        self, tokens: Int[Array, " T"], caches: list[Cache], start: int
    ) -> tuple[Float[Array, "T H"], list[Cache], list[Routing]]:
        """Pass tokens that follow `start` cached ones through all the blocks."""
        x, written, routings = self._embed(tokens), [], []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache, routing = block(x, cache, start)
            written.append(cache)
            routings.append(routing)
        return x, written, routings

    def _logits(self, x: Float[Array, "T H"]) -> Float[Array, "T V"]:
        x = _rms_norm(x, self.final_gain[...], self.config.rms_norm_eps)
        # The output matrix is the embedding. Rounding to bfloat16 would tie close logits.
        logits = jnp.einsum("th,vh->tv", x, self.embedding[...], preferred_element_type=jnp.float32)
        return logits / self.config.logits_scaling
