"""Whole tiny models of each family in transformers, wide enough for blocks and groups."""

import dataclasses

import torch

from tests.checkpoints.make_fixtures import CASES, EAGER, VOCAB, build, compute, moe_parts

WIDTHS = [
    *("hidden_size", "intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("shared_intermediate_size", "shared_experts_intermediate_size", "share_expert_dim"),
]
DEPTHS = ("depth", "num_hidden_layers", "num_layers", "encoder_layers")


def shrink_towers(config):
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is None:
            continue
        shrink_towers(part)
        if name not in ("text_config", "thinker_config", "ffn_config", "attn_config"):
            if "per_layer_config" in part.to_dict():
                part.per_layer_config = None
            for key in set(DEPTHS) & set(vars(part)):
                setattr(part, key, 1)
            for key in {"adapter_out_dim", "text_hidden_size"} & set(vars(part)):
                setattr(part, key, 128)
            for key in {"layer_types", "mlp_layer_types"} & set(vars(part)):
                setattr(part, key, getattr(part, key)[:1])


@dataclasses.dataclass
class TinyModel:
    """Saved in `folder`, as its makers would publish it."""

    case: object
    kind: type
    folder: object
    layers: list
    x: torch.Tensor
    token_ids: torch.Tensor

    @classmethod
    def make(cls, name, folder):
        case = CASES[name]
        skeleton = build(case)
        config, text = skeleton.config, skeleton.config.get_text_config()
        for key in set(WIDTHS) & set(vars(text)):
            setattr(text, key, 128)
        if hasattr(text, "unpadded_vocab_size"):
            text.unpadded_vocab_size = VOCAB
        if hasattr(text, "moe_latent_size") and text.moe_latent_size:
            text.moe_latent_size = 128
        if hasattr(text, "mamba_d_head"):
            text.mamba_d_head = text.mamba_expand * 128 // text.mamba_n_heads
        shrink_towers(config)
        config = type(config).from_dict(config.to_dict())  # Some sizes follow from others.
        torch.manual_seed(0)
        model = type(skeleton)._from_config(config, **EAGER).float()
        blocks = moe_parts(model)
        for parts in blocks.values():
            for module in parts.values():
                for key, tensor in module.state_dict().items():
                    if key.endswith("tid2eid"):
                        tensor.copy_(torch.rand(VOCAB, 12).argsort()[:, : tensor.shape[1]])
                    else:
                        tensor.copy_(0.1 * torch.randn_like(tensor))
        model.save_pretrained(folder)
        x, ids = torch.randn(1, 9, text.hidden_size), torch.randint(VOCAB, (1, 9))
        return cls(case, type(model), folder, sorted(blocks), x, ids)

    def load(self, folder, *, as_stored=False):
        model, report = self.kind.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **EAGER
        )
        assert not any(report.values()), report
        if as_stored:
            return model
        if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
            compressor.decompress_model(model)  # As the whole model's first call would.
            for module in model.modules():
                module.quantization_enabled = False  # The inputs are not rounded.
        return torch.nn.Module.float(model).eval()  # MXFP4 comes as bfloat16.

    def output(self, model, layer):
        """Of that layer's block."""
        return compute(self.case, moe_parts(model)[layer], self.x, self.token_ids).numpy()
