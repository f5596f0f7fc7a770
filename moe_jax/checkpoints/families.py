"""The table of model families: how each one's config.json describes its MoE layers."""

from collections.abc import Mapping
from typing import Any

from moe_jax.activation import Activation
from moe_jax.checkpoints import schedules
from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.family import Family, Modules
from moe_jax.checkpoints.limits import MAX_EXPERTS
from moe_jax.checkpoints.schedules import after_dense, all_but
from moe_jax.checkpoints.settings import (
    MOE_SIZE,
    bound,
    choice,
    clamped_silu,
    gpt_oss_activation,
    groups,
    if_grouped,
    named_activation,
    optional_size,
    positive,
    renormalize,
    scale,
    score,
    setting,
    shared_experts,
    size,
    softcapped_silu,
    within,
)

_SIZE = size("intermediate_size")
_SHARED_SIZE = size("shared_expert_intermediate_size", least=0)
_MLP_BIAS = setting("mlp_bias", default=False)
_CLAMPED_FIRST = clamped_silu(positive("swiglu_limit", 10.0), "before")
_STACKS = ("w13", "w2")
_LIMITS = ("swiglu_limits", "expert_swiglu_limit_list")
_SHARED_LIMITS = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")
_NUMBERED = Modules(one_by_one="w1 w3 w2")
_ONLY_STACKS = Modules(one_by_one=None)
_ONE_SHARED = Modules(shared="mlp.shared_expert")


def _cohere_share(config: Config) -> float:
    share = choice("shared_expert_combination_strategy", "average", {"average": 0.5, "sum": 1.0})
    return share(config) if shared_experts(0, _SIZE)(config) else 1.0


def _kimi_activation(config: Config) -> Activation:
    if config.values.get("hidden_act") == "situ":
        return softcapped_silu("activation_situ_beta", "activation_situ_linear_beta")(config)
    return named_activation()(config)


_PLAIN = Family().but(
    hidden_size=size("hidden_size"),
    intermediate_size=_SIZE,
    num_experts=size(
        "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", most=MAX_EXPERTS
    ),
    top_k=size(
        "num_experts_per_tok",
        "num_experts_per_token",
        "moe_topk",
        "moe_top_k",
        "moe_k",
        "top_k_experts",
    ),
    activation=named_activation(),
)
_OLMO = _PLAIN.but(renormalize=renormalize(False))
_FINE = _PLAIN.but(intermediate_size=MOE_SIZE)
_QWEN = _FINE.but(shared_size=_SHARED_SIZE, use_shared_gate=True, drafts=True, modules=_ONE_SHARED)
_MIXTRAL = _PLAIN.but(modules=_NUMBERED)
_GRANITE = _PLAIN.but(
    shared_size=optional_size("shared_intermediate_size"),
    modules=Modules("block_sparse_moe.experts", "shared_mlp", "input_linear output_linear", None),
)
_BIASED = _FINE.but(score="sigmoid", use_selection_bias=True)
_DEEPSEEK_V2 = _FINE.but(
    **{name: if_grouped(reader) for name, reader in groups().items()},
    renormalize=False,
    scale=scale(1.0),
    shared_size=shared_experts(2),
    use_shared_bias=_MLP_BIAS,
    layers=after_dense(0),
)
_GROUPED = _BIASED.but(
    **groups(),
    renormalize=renormalize(True),
    scale=scale(1.0),
    shared_size=shared_experts(1),
    layers=after_dense(1),
    drafts=True,
)
_DEEPSEEK_V3 = _GROUPED.but(**groups(8, 4), scale=scale(2.5), layers=after_dense(3))
_DEEPSEEK_V4 = _BIASED.but(
    score=score("scoring_func", "sqrtsoftplus", "sigmoid", "softmax"),
    scale=scale(1.5),
    activation=_CLAMPED_FIRST,
    shared_size=MOE_SIZE,
    use_shared_bias=_MLP_BIAS,
    layers=schedules.deepseek_v4,
    unused=("gate.bias_vl",),  # It chooses for image tokens.
    modules=_NUMBERED,
)
_GLM5 = _GROUPED.but(scale=scale(2.5), layers=after_dense(3))
_HY_V4 = _GROUPED.but(
    scale=scale(2.827),
    activation=_CLAMPED_FIRST,
    shared_activation=named_activation(),
    modules=_ONLY_STACKS,
)
_MINIMAX_M3 = _BIASED.but(
    intermediate_size=_SIZE,
    scale=scale(2.0),
    activation=gpt_oss_activation,
    shared_size=optional_size("shared_intermediate_size", default=3072),
    modules=Modules(shared_projections="gate_up_proj down_proj", one_by_one="w1 w3 w2"),
)
_MISTRAL = _GROUPED.but(score="softmax", use_selection_bias=False, group_score="top2")
_CLAMPED_BY_LAYER: dict[str, Any] = {
    "activation": clamped_silu(bound(*_LIMITS), "after"),
    "shared_activation": clamped_silu(bound(*_SHARED_LIMITS), "after"),
    "by_layer": (*_LIMITS, *_SHARED_LIMITS),
}
_STEP = _BIASED.but(
    **_CLAMPED_BY_LAYER,
    scale=scale(1.0, "moe_router_scaling_factor"),
    shared_size=optional_size("share_expert_dim", "share_expert_dims", default=1280),
    use_shared_bias=_MLP_BIAS,
    layers=schedules.step,
    modules=_ONLY_STACKS,
)
_GPT_OSS = _PLAIN.but(
    activation=gpt_oss_activation,
    use_bias=True,
    use_router_bias=True,
    transposed=_STACKS,
    modules=_ONLY_STACKS,
)
_GEMMA = _FINE.but(
    activation=named_activation("hidden_activation", "gelu_pytorch_tanh"),
    use_router_norm=True,
    use_expert_scale=True,
    norm_eps=positive("rms_norm_eps", 1e-6),
    dense_mlp=True,
    modules=Modules("experts", one_by_one=None),
)
_INKLING = _BIASED.but(
    score=score("scoring_func", "sigmoid", "sqrtsoftplus"),
    scale=scale(8.0, "route_scale", "routed_scaling_factor"),
    activation=softcapped_silu("mlp_gate_softcap", "mlp_up_softcap"),
    spellings={"w13": "experts.w13_weight", "w2": "experts.w2_weight"},
    interleaved="w13_weight",
    modules=_ONLY_STACKS,
)

FAMILIES: Mapping[str, Family] = {
    "afmoe": _BIASED.but(
        scale=scale(1.0, "route_scale"),
        shared_size=shared_experts(2),
        layers=after_dense(1, "num_dense_layers"),
    ),
    "aria": _PLAIN.but(
        activation=Activation(),
        shared_activation=named_activation(),
        shared_size=shared_experts(2, _SIZE),
        use_shared_bias=_MLP_BIAS,
        spellings={"w13": "experts.fc1.weight", "w2": "experts.fc2.weight"},
        transposed=_STACKS,
        modules=_ONLY_STACKS,
    ),
    "axk2": _GROUPED.but(**groups(null=1), scale=scale(2.5)),
    "bailing_hybrid": _DEEPSEEK_V3.but(**_CLAMPED_BY_LAYER, layers=after_dense(2)),
    "beam": _DEEPSEEK_V3.but(shared_size=0),
    "cohere2_moe": _PLAIN.but(
        score=score("expert_selection_fn", "softmax", "sigmoid"),
        renormalize=lambda config: (
            config.values.get("expert_selection_fn") != "sigmoid" or renormalize(True)(config)
        ),
        shared_size=shared_experts(0, _SIZE),
        scale=_cohere_share,
        shared_scale=_cohere_share,
        layers=after_dense(0),
    ),
    "dbrx": Family().but(
        hidden_size=size("d_model"),
        intermediate_size=within("ffn_config", size("ffn_hidden_size")),
        num_experts=within("ffn_config", _PLAIN.arguments["num_experts"]),
        top_k=within("ffn_config", _PLAIN.arguments["top_k"]),
        activation=within("ffn_config", within("ffn_act_fn", named_activation("name"))),
        renormalize=within(
            "ffn_config", choice("moe_normalize_expert_weights", 1.0, {1: True, None: False})
        ),
        spellings={"w13": "experts.mlp.w1 experts.mlp.v1", "w2": "experts.mlp.w2"},
        transposed=("w2",),
        modules=Modules(experts=None, one_by_one=None),
    ),
    "deepseek_ocr2": _DEEPSEEK_V2,
    "deepseek_ref": _DEEPSEEK_V4,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": _DEEPSEEK_V4,
    # Its encoder and its decoder each have a module for the same experts.
    "diffusion_gemma": _GEMMA.but(modules=Modules(experts=None, one_by_one=None)),
    "dots1": _GROUPED.but(
        renormalize=renormalize(False), shared_size=shared_experts(0), layers=after_dense(0)
    ),
    "dots3_note": _GROUPED.but(
        shared_size=shared_experts(
            1,
            size(
                "shared_experts_intermediate_size",
                "moe_shared_expert_intermediate_size",
                default=1536,
            ),
        ),
        modules=Modules(layers="model.language_model.layers"),
    ),
    "ernie4_5_moe": _FINE.but(
        use_selection_bias=True,
        shared_size=shared_experts(2),
        use_shared_bias=setting("use_bias", default=False),
        layers=schedules.ernie,
    ),
    "exaone_moe": _GROUPED.but(scale=scale(2.5)),
    "flex_olmo": _OLMO,
    "flint": _FINE.but(
        score="sigmoid",
        renormalize=renormalize(True),
        shared_size=_SHARED_SIZE,
        layers=all_but(0, 1),
        modules=_ONE_SHARED,
    ),
    "gemma4": _GEMMA.but(layers=schedules.gemma),
    "glm4_moe": _GROUPED,
    "glm4_moe_lite": _GROUPED.but(scale=scale(1.8)),
    "glm4v_moe": _GROUPED,
    "glm5_next": _GLM5.but(activation=_CLAMPED_FIRST),
    "glm_moe_dsa": _GLM5,
    "gpt_oss": _GPT_OSS.but(interleaved="gate_up_proj"),
    "granitemoe": _PLAIN.but(modules=_GRANITE.modules),
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": _GRANITE.but(
        shared_size=optional_size("shared_intermediate_size", default=1024),
        layers=schedules.granite_hybrid,
    ),
    "granitemoeshared": _GRANITE,
    "hunyuan_v1_moe": _PLAIN.but(
        shared_size=_SIZE,
        by_layer=("num_experts", "moe_topk"),
        modules=Modules(shared="mlp.shared_mlp"),
    ),
    "hy_v3": _BIASED.but(
        scale=scale(2.826, "router_scaling_factor"),
        shared_size=shared_experts(1),
        use_shared_bias=_MLP_BIAS,
        layers=after_dense(1),
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl": _HY_V4,
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "jamba": _PLAIN.but(
        renormalize=False, layers=schedules.jamba, modules=Modules("feed_forward.experts")
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": _GROUPED.but(
        scale=scale(2.446),
        activation=_kimi_activation,
        latent_size=optional_size("routed_expert_hidden_size"),
        use_latent_norm=setting("latent_moe_use_norm", default=False),
        norm_eps=positive("rms_norm_eps", 1e-5),
        modules=_NUMBERED,
    ),
    "laguna": _BIASED.but(
        scale=scale(1.0, "moe_routed_scaling_factor"),
        logit_cap=bound("moe_router_logit_softcapping"),
        weight_on_input=choice("moe_apply_router_weight_on_input", False, {False: False}),
        shared_size=_SHARED_SIZE,
        layers=after_dense(1),
        modules=Modules(in_adapters={"mlp.shared_experts": "mlp.shared_expert"}),
    ),
    "lara_mini": _FINE.but(
        renormalize=renormalize(True),
        shared_size=_SHARED_SIZE,
        modules=Modules(shared="mlp.shared_expert", one_by_one=None),
    ),
    "lfm2_moe": _BIASED.but(
        use_selection_bias=setting("use_expert_bias", default=True),
        renormalize=renormalize(True),
        scale=scale(1.0),
        activation=Activation(),
        layers=after_dense(2, "num_dense_layers"),
        modules=Modules("feed_forward.experts", one_by_one="w1 w3 w2"),
    ),
    "llama4": _PLAIN.but(
        score="sigmoid",
        renormalize=False,
        weight_on_input=True,
        shared_size=_SIZE,
        layers=schedules.llama4,
        transposed=_STACKS,
        modules=Modules("feed_forward.experts", "feed_forward.shared_expert", is_mistaken=True),
    ),
    "longcat_flash": _PLAIN.but(
        intermediate_size=size("expert_ffn_hidden_size", "moe_intermediate_size"),
        identity_experts=size("zero_expert_num", default=256, null=0, least=0, most=MAX_EXPERTS),
        use_selection_bias=True,
        renormalize=False,
        scale=scale(6.0),
        layers=schedules.longcat,
    ),
    "mellum": _FINE.but(renormalize=renormalize(True)),
    "mimo_v2_flash": _GROUPED.but(
        scale=setting("routed_scaling_factor", default=1.0, null=1.0), shared_size=0
    ),
    "minicpm5_moe": _GROUPED.but(scale=scale(3.66)),
    "minimax": _MIXTRAL,
    "minimax_m2": _BIASED.but(intermediate_size=_SIZE, modules=_NUMBERED),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl": _MINIMAX_M3,
    "mistral4": _MISTRAL.but(layers=after_dense(0), modules=_ONLY_STACKS),
    "mistral_large4": _MISTRAL.but(
        renormalize=True,
        modules=Modules(
            one_by_one="w1 w3 w2",
            in_adapters={"mlp.experts": "experts", "mlp.shared_experts": "shared_experts"},
        ),
    ),
    "mixtral": _MIXTRAL,
    "nemotron_h": _GROUPED.but(
        activation=named_activation("mlp_hidden_act", "relu2", gated=False),
        latent_size=optional_size("moe_latent_size"),
        shared_size=size("moe_shared_expert_intermediate_size", least=0),
        use_shared_bias=_MLP_BIAS,
        layers=schedules.nemotron,
        modules=Modules("mixer.experts", "mixer.shared_experts", "up_proj down_proj"),
    ),
    "olmoe": _OLMO,
    "openai_privacy_filter": _GPT_OSS,
    "phimoe": _MIXTRAL.but(
        top_k=choice("num_experts_per_tok", 2, {2: 2}),
        sparsemixer=positive("router_jitter_noise", 0.01, or_zero=True),
        renormalize=False,
    ),
    "qwen2_moe": _QWEN.but(renormalize=renormalize(False), layers=all_but()),
    "qwen3_5_moe": _QWEN,
    "qwen3_moe": _FINE.but(renormalize=renormalize(False), layers=all_but()),
    "qwen3_next": _QWEN.but(renormalize=renormalize(True), layers=all_but()),
    "qwen3_omni_moe": _FINE.but(renormalize=renormalize(True), layers=all_but()),
    "qwen3_vl_moe": _FINE.but(layers=all_but(), transposed=_STACKS, modules=_ONLY_STACKS),
    "qwen4_exp": _QWEN.but(renormalize=renormalize(True)),
    "qwen4_moe": _QWEN.but(renormalize=renormalize(True)),
    "solar_open": _GROUPED.but(layers=after_dense(0)),
    "step3p5": _STEP,
    "step3p7": _STEP,
    "unlimited_ocr": _DEEPSEEK_V2.but(layers=after_dense(1)),
}

# The other models with experts in transformers, and what each has that `MoE` lacks.
REFUSED: Mapping[str, str] = {
    "axk1": "a norm on the block's output",
    "doge": "experts of one neuron, found by product keys",
    "ergo": "a norm on each expert's output",
    "ernie4_5_vl_moe": "one set of experts for text and another for images",
    "inkling": "shared experts that the router weighs",
    "jetmoe": "a bias on the block's output",
    "kolibri1": "a selection bias on the logits",
    "kolibri1_1": "a selection bias on the logits",
    "muse_spark": "a norm on each expert's output",
    "nllb-moe": "an encoder and a decoder, with its own rule for capacity",
    "switch_transformers": "an encoder and a decoder, with a capacity for each sequence",
    "zaya": "a router that is an MLP, fed by the layer before",
}


def family_of(config: Config) -> Family:
    model_type = config.get("model_type", str)
    name = model_type.removesuffix("_text")
    if name in REFUSED:
        raise ValueError(
            f"{config.path} has model_type {model_type!r}, which is not supported: "
            f"it has {REFUSED[name]}."
        )
    if name not in FAMILIES:
        raise ValueError(
            f"{config.path} has model_type {model_type!r:.80}, which is not a known MoE family. "
            f"Known: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[name]
