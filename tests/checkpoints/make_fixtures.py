"""Make the tiny checkpoints in fixtures/, and record what transformers computes with them.

    python tests/checkpoints/make_fixtures.py        # needs torch and transformers

Each case is a whole model, saved by transformers and then cut down to one MoE block:

    config.json
    model.safetensors      in the layout that the model's makers publish
    stacked.safetensors    in transformers' own layout, where that differs
    expected.safetensors   x, token_ids and the block's y; `layer` and `moe_layers` as metadata
"""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer")
VOCAB = 20

# Every model gets those of these that its config knows. With 12 experts, 10 sorts before 2.
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 6,
    "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 10,
    "moe_shared_expert_intermediate_size": 10,
    "num_experts": 12,
    "num_local_experts": 12,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "num_hidden_layers": 4,
    "vocab_size": VOCAB,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL_VISION = {"depth": 1, "num_hidden_layers": 1}
EAGER = {"experts_implementation": "eager"}  # The default needs sizes that are multiples of 4.
GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


@dataclasses.dataclass(frozen=True)
class Case:
    model_type: str
    layer: int = 1
    settings: dict = dataclasses.field(default_factory=dict)
    multimodal: bool = False


CASES = {
    "mixtral": Case("mixtral"),
    "minimax_m2": Case("minimax_m2"),
    "olmoe": Case("olmoe", 0, {"hidden_act": "gelu"}),
    "qwen2_moe": Case("qwen2_moe", 3, {"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    "qwen3_moe": Case("qwen3_moe", 1, {"norm_topk_prob": True, "mlp_only_layers": [2]}),
    "qwen3_next": Case("qwen3_next", 1, {"hidden_act": "gelu_pytorch_tanh"}),
    "qwen3_5_moe": Case("qwen3_5_moe", multimodal=True),
    "qwen4_moe": Case("qwen4_moe", 1, {"norm_topk_prob": False}, multimodal=True),
    "deepseek_v2": Case("deepseek_v2", 1, {**GROUPED, "first_k_dense_replace": 1}),
    "deepseek_v2_grouped": Case(
        "deepseek_v2", 1, {**GROUPED, "topk_method": "group_limited_greedy", "n_shared_experts": 0}
    ),
    "deepseek_v3": Case("deepseek_v3", 3, GROUPED),
    "deepseek_v4": Case("deepseek_v4", 3, {"swiglu_limit": 1.0}),
    "deepseek_v4_hash": Case("deepseek_v4", 2, {"swiglu_limit": 1.0}),
    "glm4_moe": Case("glm4_moe", 1, {**GROUPED, "norm_topk_prob": False, "n_shared_experts": 2}),
    "glm5_next": Case("glm5_next", 3, {"swiglu_limit": 1.0}, multimodal=True),
    # In these two, as in the real models, a shape does not show whether it is transposed.
    "gpt_oss": Case("gpt_oss", 1, {"hidden_size": 8, "intermediate_size": 8, "swiglu_limit": 1.0}),
    "granitemoe": Case("granitemoe", 1, {"intermediate_size": 8}),
    "llama4": Case("llama4", 1, {"interleave_moe_layer_step": 2}, multimodal=True),
    "nemotron_h": Case("nemotron_h", 1, GROUPED),
}


def small(config_class, sizes):
    known = {field.name for field in dataclasses.fields(config_class)}
    return {key: value for key, value in sizes.items() if key in known}


def build(case):
    config_class = transformers.CONFIG_MAPPING[case.model_type]
    if not case.multimodal:
        config = config_class(**{**small(config_class, SMALL), **case.settings})
        return transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    defaults = config_class()
    config = config_class(
        text_config={**small(defaults.text_config, SMALL), **case.settings},
        vision_config=small(defaults.vision_config, SMALL_VISION),
    )
    return transformers.AutoModelForImageTextToText.from_config(config, **EAGER)


def moe_blocks(model):
    """The MoE blocks by layer number."""
    return {
        int(name.split(".")[-2]): module
        for name, module in model.named_modules()
        if hasattr(module, "experts")
    }


def randomize(block):
    """Give values of order 1 all the way through, that bfloat16 holds exactly."""
    for name, tensor in block.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCAB, SMALL["num_experts"]).argsort()[:, : tensor.shape[1]])
        else:
            tensor.copy_((0.3 * torch.randn_like(tensor)).bfloat16())


def saved_block(model, layer, folder, *, original):
    model.save_pretrained(folder, save_original_format=original)
    return {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if any(f"layers.{layer}.{block}." in name for block in BLOCKS)
    }


@torch.no_grad()
def make(case, folder):
    torch.manual_seed(0)
    model = build(case).float().eval()
    blocks = moe_blocks(model)
    block = blocks[case.layer]
    randomize(block)

    x = torch.randn(2, 9, model.config.get_text_config().hidden_size)
    token_ids = torch.randint(VOCAB, x.shape[:-1], dtype=torch.int32)
    y = block(x, token_ids) if case.model_type == "deepseek_v4" else block(x)
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)

    folder.mkdir(parents=True)
    save_file(
        {"x": x, "token_ids": token_ids, "y": y},
        folder / "expected.safetensors",
        metadata={"case": json.dumps({"layer": case.layer, "moe_layers": sorted(blocks)})},
    )
    with tempfile.TemporaryDirectory() as scratch:
        published = saved_block(model, case.layer, Path(scratch), original=True)
        shutil.copy(Path(scratch) / "config.json", folder)
        stacked = saved_block(model, case.layer, Path(scratch), original=False)
    save_file(published, folder / "model.safetensors")
    if stacked.keys() != published.keys():
        save_file(stacked, folder / "stacked.safetensors")


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    for name, case in CASES.items():
        print(name, flush=True)
        make(case, FIXTURES / name)
