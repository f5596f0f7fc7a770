"""PyTorch's side of `whole_model`: transformers' Granite, with grouped_mm and compiled layers."""

import gc
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.peers.harness import TorchContender
from benchmarks.whole_model import EMBEDDING, LOGITS, RESIDUAL, Sizes


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _config(sizes: Sizes) -> transformers.GraniteMoeConfig:
    return transformers.GraniteMoeConfig(
        vocab_size=sizes.vocab,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        num_local_experts=sizes.experts,
        num_experts_per_tok=sizes.top_k,
        embedding_multiplier=EMBEDDING,
        residual_multiplier=RESIDUAL,
        logits_scaling=1 / LOGITS,
        attention_multiplier=(sizes.hidden // sizes.heads) ** -0.5,
        tie_word_embeddings=True,
        use_cache=False,
    )


class Trainer(TorchContender):
    packages = ("torch", "transformers")

    def __init__(self) -> None:
        super().__init__("cuda" if torch.cuda.is_available() else "cpu")

    def prepare(self, cases: Sequence[Sizes]) -> None:
        """`torch.compile` compiles on the first call. All layers share its code, so two will do."""
        for sizes in cases:
            self.start(sizes._replace(layers=min(sizes.layers, 2)))()
        gc.collect()
        torch.cuda.empty_cache()

    def start(self, sizes: Sizes) -> Callable[[], Tensor]:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(
                _config(sizes), experts_implementation="grouped_mm"
            ).to(torch.bfloat16)
            tokens = torch.randint(sizes.vocab, (sizes.batch, sizes.length + 1))
        # grouped_mm ignores autocast, so float32 masters stand beside a bf16 model, as in Megatron.
        weights = list(model.parameters())
        masters = [weight.detach().float() for weight in weights]
        for master in masters:
            master.grad = torch.zeros_like(master)
        adamw, loss_of = torch.optim.AdamW(masters, 1e-5, fused=True), _cross_entropy
        if self.device == "cuda":
            loss_of = torch.compile(loss_of)
            for layer in model.model.layers:
                layer.compile()

        def step() -> Tensor:
            loss = loss_of(model(tokens[:, :-1]).logits, tokens[:, 1:])
            gradients = torch.autograd.grad(loss, weights)
            with torch.no_grad():
                torch._foreach_copy_([master.grad for master in masters], gradients)
                adamw.step()
                torch._foreach_copy_(weights, masters)
            return loss.detach()

        return step

    def peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else None
