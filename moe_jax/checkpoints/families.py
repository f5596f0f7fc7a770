"""The table of model families: how each one's config.json describes its MoE layers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.limits import MAX_LAYERS
from moe_jax.routing.scores import Score

# What a layer is: MoE with a learned choice, MoE with a hash table, or anything else.
LayerKind = Literal["moe", "hash", "dense"]


def _every_layer(config: Config) -> list[LayerKind]:
    return _moe_where(config, lambda n: True)


def _after_dense_layers(config: Config) -> list[LayerKind]:
    return _moe_where(config, lambda n: n >= config.count("first_k_dense_replace", least=0))


def _qwen_layers(config: Config) -> list[LayerKind]:
    config = config.with_defaults({"decoder_sparse_step": 1, "mlp_only_layers": []})
    step, dense = config.count("decoder_sparse_step"), set(config.get_list("mlp_only_layers", int))
    return _moe_where(config, lambda n: (n + 1) % step == 0 and n not in dense)


def _llama4_layers(config: Config) -> list[LayerKind]:
    if "moe_layers" in config:
        return _moe_where(config, lambda n: n in config.get("moe_layers", list))
    return _moe_where(config, lambda n: (n + 1) % config.count("interleave_moe_layer_step") == 0)


def _glm5_layers(config: Config) -> list[LayerKind]:
    if "mlp_layer_types" not in config:
        return _after_dense_layers(config)
    return ["moe" if kind == "sparse" else "dense" for kind in config.get("mlp_layer_types", list)]


def _deepseek_v4_layers(config: Config) -> list[LayerKind]:
    if "mlp_layer_types" in config:
        kinds = config.get("mlp_layer_types", list)
        return ["hash" if kind == "hash_moe" else "moe" for kind in kinds]
    hashed = config.count("num_hash_layers", least=0)
    return [
        "hash" if n < hashed else "moe"
        for n in range(config.count("num_hidden_layers", most=MAX_LAYERS))
    ]


def _nemotron_layers(config: Config) -> list[LayerKind]:
    if "layers_block_type" in config:
        kinds = config.get("layers_block_type", list)
    else:
        kinds = list(config.get("hybrid_override_pattern", str))
    return ["moe" if kind in ("moe", "E") else "dense" for kind in kinds]


def _moe_where(config: Config, is_moe: Callable[[int], bool]) -> list[LayerKind]:
    return [
        "moe" if is_moe(n) else "dense"
        for n in range(config.count("num_hidden_layers", most=MAX_LAYERS))
    ]


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        settings: the optional keys of config.json that this family obeys, with their defaults.
        size_key: the key of a routed expert's intermediate size.
        shared_keys: keys whose product is the shared expert's intermediate size.
        layers: what kind each layer is.
        score, renormalize: hold unless `settings` has scoring_func or norm_topk_prob.
        transposed: whether stacked expert matrices are stored [E, inputs, outputs].
        interleaved: whether joined gate and up rows alternate.
        The rest are `MoE`'s and `Activation`'s arguments.
    """

    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    size_key: str = "intermediate_size"
    shared_keys: tuple[str, ...] = ()
    layers: Callable[[Config], list[LayerKind]] = _every_layer
    score: Score = "softmax"
    renormalize: bool = True
    gated: bool = True
    weight_on_input: bool = False
    use_bias: bool = False
    use_router_bias: bool = False
    use_selection_bias: bool = False
    use_shared_gate: bool = False
    transposed: bool = False
    interleaved: bool = False

    def but(self, **changes: Any) -> "Family":
        """A relative of this family. Its `settings` are laid over this one's."""
        settings = {**self.settings, **changes.pop("settings", {})}
        return dataclasses.replace(self, settings=settings, **changes)


_PLAIN = Family(settings={"hidden_act": "silu"})
_FINE_GRAINED = _PLAIN.but(size_key="moe_intermediate_size")
_QWEN = _FINE_GRAINED.but(shared_keys=("shared_expert_intermediate_size",), use_shared_gate=True)
_DEEPSEEK = _FINE_GRAINED.but(
    settings={"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "n_shared_experts": 1},
    shared_keys=("moe_intermediate_size", "n_shared_experts"),
    layers=_after_dense_layers,
)
_BIASED_GROUPED = _DEEPSEEK.but(
    settings={"norm_topk_prob": True}, score="sigmoid", use_selection_bias=True
)

FAMILIES: Mapping[str, Family] = {
    "mixtral": _PLAIN,
    "granitemoe": _PLAIN,
    "minimax_m2": _PLAIN.but(score="sigmoid", use_selection_bias=True),
    "olmoe": _PLAIN.but(settings={"norm_topk_prob": False}),
    "qwen2_moe": _QWEN.but(settings={"norm_topk_prob": False}, layers=_qwen_layers),
    "qwen3_moe": _FINE_GRAINED.but(settings={"norm_topk_prob": False}, layers=_qwen_layers),
    "qwen3_next": _QWEN.but(settings={"norm_topk_prob": True}, layers=_qwen_layers),
    "qwen3_5_moe": _QWEN,
    "qwen4_moe": _QWEN.but(settings={"norm_topk_prob": True}),
    "deepseek_v2": _DEEPSEEK.but(
        settings={"topk_method": "greedy", "n_shared_experts": 2, "first_k_dense_replace": 0},
        renormalize=False,
    ),
    "deepseek_v3": _BIASED_GROUPED.but(
        settings={
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
            "first_k_dense_replace": 3,
        }
    ),
    "deepseek_v4": _FINE_GRAINED.but(
        settings={
            "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "num_hash_layers": 3,
        },
        shared_keys=("moe_intermediate_size",),
        layers=_deepseek_v4_layers,
        use_selection_bias=True,
    ),
    "glm4_moe": _BIASED_GROUPED.but(settings={"first_k_dense_replace": 1}),
    "glm5_next": _BIASED_GROUPED.but(
        settings={"routed_scaling_factor": 2.5, "swiglu_limit": 10.0, "first_k_dense_replace": 3},
        layers=_glm5_layers,
    ),
    "nemotron_h": _BIASED_GROUPED.but(
        settings={"mlp_hidden_act": "relu2"},
        shared_keys=("moe_shared_expert_intermediate_size",),
        layers=_nemotron_layers,
        gated=False,
    ),
    "gpt_oss": Family(
        settings={"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        use_bias=True,
        use_router_bias=True,
        transposed=True,
        interleaved=True,
    ),
    "llama4": _PLAIN.but(
        settings={"interleave_moe_layer_step": 1},
        shared_keys=("intermediate_size",),
        layers=_llama4_layers,
        score="sigmoid",
        renormalize=False,
        weight_on_input=True,
        transposed=True,
    ),
}


def family_of(config: Config) -> Family:
    model_type = config.get("model_type", str)
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if family is None:
        raise ValueError(
            f"{config.path} has model_type {model_type!r}, which is not a known MoE family. "
            f"Known: {', '.join(sorted(FAMILIES))}."
        )
    return family
