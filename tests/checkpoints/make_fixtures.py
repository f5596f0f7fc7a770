"""Make the tiny checkpoints in fixtures/, and record what transformers computes with them.

    python tests/checkpoints/make_fixtures.py [NAME ...]       # needs torch and transformers

Each case is a whole model without weights, of which one MoE block is filled in and saved:

    config.json
    model.safetensors      in the layout that the model's makers publish
    stacked.safetensors    in transformers' own layout, where that differs
    expected.safetensors   x, token_ids and the block's y; `layer` and `moe_layers` as metadata
"""

import dataclasses
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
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
EAGER = {"experts_implementation": "eager"}  # The default needs sizes that are multiples of 4.
GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}

# Smaller still, and with every setting off its default, so that one that is not read shows.
TINY = {
    **SMALL,
    "hidden_size": 8,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 6),
    **dict.fromkeys(["moe_topk", "moe_k", "top_k_experts"], 3),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 3),
    **dict.fromkeys(["shared_intermediate_size", "shared_experts_intermediate_size"], 5),
    **dict.fromkeys(["routed_scaling_factor", "route_scale", "router_scaling_factor"], 1.7),
    **dict.fromkeys(["moe_routed_scaling_factor", "moe_router_scaling_factor"], 1.7),
    "n_group": 3,
    "topk_group": 2,
    "swiglu_limit": 0.5,
    "swiglu_alpha": 1.3,
    "mlp_gate_softcap": 0.5,
    "mlp_up_softcap": 0.8,
    "mlp_bias": True,
    "rms_norm_eps": 0.1,
}
AROUND = {  # What some need beside a tiny text part.
    "dots3_note": {f"{part}_config": {"adapter_out_dim": 8} for part in ("vision", "audio")},
    "inkling2": {"vision_config": {"text_hidden_size": 8}},
    "inkling2_loop": {"vision_config": {"text_hidden_size": 8}},
    "qwen3_omni_moe": {"enable_audio_output": False},
}
DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
LIMITS = {"swiglu_limits": [0, 0, 0.3, 0.5], "swiglu_limits_shared": [0, 0, 0.6, 0.2]}


@dataclasses.dataclass(frozen=True)
class Case:
    model_type: str
    layer: int = 1
    settings: dict = dataclasses.field(default_factory=dict)
    multimodal: bool = False
    tiny: bool = False


def tiny(model_type, layer=3, *, multimodal=False, **settings):
    return Case(model_type, layer, settings, multimodal, tiny=True)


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
CASES |= {
    case.model_type: case
    for case in [
        *map(tiny, ["afmoe", "axk2", "beam", "deepseek_v32", "dots1", "exaone_moe", "flex_olmo"]),
        *map(tiny, ["flint", "glm4_moe_lite", "glm_moe_dsa", "granitemoe_swa", "granitemoeshared"]),
        *map(tiny, ["hy_v3", "hy_v4", "jamba", "kimi_linear", "lara_mini", "mellum"]),
        *map(tiny, ["mimo_v2_flash", "minicpm5_moe", "minimax", "mistral4", "solar_open"]),
        *(
            tiny(model_type, multimodal=True)
            for model_type in [
                *("aria", "diffusion_gemma", "glm4v_moe", "hy_v4_vl", "minimax_m3_vl"),
                *("mistral_large4", "qwen3_vl_moe", "unlimited_ocr", "dots3_note", "inkling2"),
                "qwen3_omni_moe",
            ]
        ),
        tiny("bailing_hybrid", **LIMITS),
        tiny("cohere2_moe", expert_selection_fn="sigmoid", first_k_dense_replace=1),
        tiny(
            "dbrx",
            d_model=8,
            n_heads=2,
            n_layers=4,
            attn_config={"rope_theta": 1e4},
            ffn_config={"ffn_hidden_size": 4, "moe_num_experts": 6, "moe_top_k": 3},
        ),
        tiny("deepseek_ocr2", multimodal=True, **DENSE_FIRST),
        tiny("ernie4_5_moe", 1, use_bias=True, moe_layer_interval=2, moe_layer_end_index=2),
        tiny("gemma4", multimodal=True, enable_moe_block=True),
        tiny("granitemoehybrid", layer_types=["full_attention"] * 4, mamba_n_heads=2),
        tiny("hunyuan_v1_moe", 2, moe_topk=[1, 2, 4, 3], head_dim=4),
        tiny(
            "inkling2_loop",
            multimodal=True,
            loop_layer_index_start=1,
            loop_layer_index_end=3,
            n_layers_per_attn_res_block=1,
        ),
        tiny("laguna", moe_router_logit_softcapping=0.5),
        tiny("lfm2_moe", layer_types=["conv"] * 4),
        tiny(
            "longcat_flash",
            num_layers=4,
            num_hidden_layers=8,
            expert_ffn_hidden_size=4,
            zero_expert_num=3,
        ),
        tiny("openai_privacy_filter"),
        tiny("phimoe", num_experts_per_tok=2, router_jitter_noise=0.2),
        tiny("qwen4_exp", multimodal=True, layer_types=["linear_attention"] * 4),
        tiny("step3p7", multimodal=True, share_expert_dim=5, **LIMITS),
    ]
}
CASES["nemotron_h_latent"] = tiny("nemotron_h", 1, moe_latent_size=5, mlp_bias=False)


def text_settings(config_class, case):
    known = {field.name: field.default for field in dataclasses.fields(config_class)}
    sizes = TINY | {"norm_topk_prob": not known.get("norm_topk_prob")} if case.tiny else SMALL
    return {key: value for key, value in sizes.items() if key in known} | case.settings


def configure(config_class, case):
    for key in ("thinker_config", "text_config") if case.multimodal else ():
        if key in config_class.sub_configs:
            inner = type(getattr(config_class(), key))
            return config_class(
                **{key: configure(inner, case).to_dict()}, **AROUND.get(config_class.model_type, {})
            )
    return config_class(**text_settings(config_class, case))


def build(case):
    config = configure(transformers.CONFIG_MAPPING[case.model_type], case)
    makers = ["MultimodalLM", "ImageTextToText"] * case.multimodal + [
        "CausalLM",
        "TokenClassification",
    ]
    autos = (getattr(transformers, f"AutoModelFor{maker}") for maker in makers)
    auto = next(auto for auto in autos if type(config) in auto._model_mapping)
    with torch.device("meta"):
        return auto.from_config(config, **EAGER)


def moe_parts(model):
    """By layer number, the modules that make up its MoE block, under their names in the model."""
    parts = {}
    for name, module in model.named_modules():
        place = re.search(r"(?:layers|blocks)\.(\d+)(\.\w+)?$", name)
        if place and hasattr(module, "experts") and not re.search("vis|talker|audio", name):
            owner = name.removesuffix(place[2] or "")
            ends = [place[2], ".shared_mlp"] if place[2] else [".router", ".experts"]
            found = dict(model.get_submodule(owner).named_modules(prefix=owner))
            parts.setdefault(
                int(place[1]),
                {owner + end: found[owner + end] for end in ends if owner + end in found},
            )
    return parts


def randomize(module):
    """Give values of order 1 all the way through, that bfloat16 holds exactly."""
    for name, tensor in module.to_empty(device="cpu").float().state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCAB, SMALL["num_experts"]).argsort()[:, : tensor.shape[1]])
        else:
            tensor.copy_((0.3 * torch.randn_like(tensor)).bfloat16())


def compute(case, parts, x, token_ids):
    """What the decoder layer does with the parts of its block."""
    first, *others = parts.values()
    if next(iter(parts)).endswith(".router"):
        _, weights, ids = first(x.flatten(0, 1))
        return others[0](x.flatten(0, 1), ids, weights).reshape(x.shape)
    y = first(x, token_ids) if case.model_type == "deepseek_v4" else first(x)
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape) + sum(f(x) for f in others)


def saved_block(model, parts, folder, *, original):
    state = {}
    for name, module in parts.items():
        state |= module.state_dict(prefix=f"{name}.")
    model.save_pretrained(folder, state_dict=state, save_original_format=original)
    return {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }


@torch.no_grad()
def make(case, folder):
    torch.manual_seed(0)
    model = build(case).eval()
    blocks = moe_parts(model)
    parts = blocks[case.layer]
    for module in parts.values():
        randomize(module)

    x = torch.randn(2, 9, model.config.get_text_config().hidden_size)
    token_ids = torch.randint(VOCAB, x.shape[:-1], dtype=torch.int32)
    y = compute(case, parts, x, token_ids)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    save_file(
        {"x": x, "token_ids": token_ids, "y": y},
        folder / "expected.safetensors",
        metadata={"case": json.dumps({"layer": case.layer, "moe_layers": sorted(blocks)})},
    )
    with tempfile.TemporaryDirectory() as scratch:
        published = saved_block(model, parts, Path(scratch), original=True)
        config = json.loads((Path(scratch) / "config.json").read_bytes())
        stacked = saved_block(model, parts, Path(scratch), original=False)
    (folder / "config.json").write_text(json.dumps(without_towers(config)) + "\n")
    save_file(published, folder / "model.safetensors")
    if stacked.keys() != published.keys():
        save_file(stacked, folder / "stacked.safetensors")


def without_towers(config):
    """The settings of the vision and speech parts would be most of a fixture's bytes."""
    return {
        key: without_towers(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not re.fullmatch(r"(vision|audio|talker|code2wav)_config", key)
    }


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or CASES:
        print(name, flush=True)
        make(CASES[name], FIXTURES / name)
