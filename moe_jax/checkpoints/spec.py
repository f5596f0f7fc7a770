"""From config.json and a family's row in the table to the settings of one layer."""

import dataclasses
import math
import numbers
import warnings
from typing import Any

from moe_jax.activation import Activation
from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.families import Family, LayerKind
from moe_jax.checkpoints.limits import MAX_EXPERTS
from moe_jax.routing.scores import Score, check_score
from moe_jax.routing.selection import Selection

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts")
_NULL_MEANS = {"n_shared_experts": 0, "mlp_only_layers": []}


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The arguments of `MoE` that a checkpoint fixes."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    activation: Activation
    score: Score
    renormalize: bool
    num_groups: int
    top_groups: int
    scale: float
    weight_on_input: bool
    use_bias: bool
    use_router_bias: bool
    use_selection_bias: bool
    hash_vocab_size: int
    shared_size: int
    use_shared_gate: bool


def layer_spec(config: Config, family: Family, layer: int) -> LayerSpec:
    _refuse_unsupported(config)
    config = config.with_defaults(family.settings).with_nulls_as(_NULL_MEANS)
    hashed = _layer_kind(config, family, layer) == "hash"
    num_groups, top_groups = _groups(config, family)
    shared_factors = [config.count(key, least=0) for key in family.shared_keys]
    spec = LayerSpec(
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count(family.size_key),
        num_experts=config.count(*_EXPERT_COUNT, most=MAX_EXPERTS),
        top_k=config.count("num_experts_per_tok"),
        activation=_activation(config, family),
        score=_setting(config, family, "scoring_func", family.score),
        renormalize=_setting(config, family, "norm_topk_prob", family.renormalize),
        num_groups=num_groups,
        top_groups=top_groups,
        scale=_setting(config, family, "routed_scaling_factor", 1.0),
        weight_on_input=family.weight_on_input,
        use_bias=family.use_bias,
        use_router_bias=family.use_router_bias,
        use_selection_bias=family.use_selection_bias and not hashed,
        hash_vocab_size=config.count("vocab_size") if hashed else 0,
        shared_size=math.prod(shared_factors) if shared_factors else 0,
        use_shared_gate=family.use_shared_gate,
    )
    try:
        check_score(spec.score)
        Selection(spec.top_k, num_groups, top_groups, None).check(spec.num_experts)
    except ValueError as error:
        raise ValueError(f"{config.path} describes an impossible router: {error}") from error
    return spec


def _refuse_unsupported(config: Config) -> None:
    if "moe_latent_size" in config:
        raise ValueError(
            f"{config.path} sets moe_latent_size: experts in a latent space are not supported."
        )


def _layer_kind(config: Config, family: Family, layer: int) -> LayerKind:
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
        raise TypeError(f"layer={layer!r} must be an int.")
    kinds = family.layers(config)
    if not 0 <= layer < len(kinds):
        raise ValueError(f"There is no layer {layer}: the model has layers 0 to {len(kinds) - 1}.")
    if kinds[layer] == "dense":
        sparse = ", ".join(str(n) for n, kind in enumerate(kinds) if kind != "dense")
        raise ValueError(
            f"Layer {layer} is dense: it has no experts. The MoE layers are: {sparse or 'none'}."
        )
    return kinds[layer]


def _setting(config: Config, family: Family, key: str, fixed: Any) -> Any:
    """The config's value if the family obeys `key`, and otherwise `fixed`."""
    if key in family.settings:
        return config.get(key, type(family.settings[key]))
    if key in config and config.values[key] != fixed:
        warnings.warn(
            f"{config.path} has {key}={config.values[key]!r}, which transformers does not obey "
            f"for this model_type. Using {fixed!r}, as it does.",
            stacklevel=2,
        )
    return fixed


def _groups(config: Config, family: Family) -> tuple[int, int]:
    grouped = "n_group" in family.settings
    if "topk_method" in family.settings:
        method = config.get("topk_method", str)
        if method not in ("greedy", "group_limited_greedy"):
            raise ValueError(
                f"{config.path} has topk_method={method!r}. Known: greedy, group_limited_greedy."
            )
        grouped = method != "greedy"
    return (config.count("n_group"), config.count("topk_group")) if grouped else (1, 1)


def _activation(config: Config, family: Family) -> Activation:
    key = "mlp_hidden_act" if "mlp_hidden_act" in family.settings else "hidden_act"
    name = _setting(config, family, key, "silu")
    if name not in _ACTIVATIONS:
        raise ValueError(f"{config.path} has {key}={name!r}. Known: {', '.join(_ACTIVATIONS)}.")
    alpha = _setting(config, family, "swiglu_alpha", None)
    limit = _setting(config, family, "swiglu_limit", None)
    if limit is not None and alpha is None:
        return Activation(_ACTIVATIONS[name], limit=limit, clamp="before")
    return Activation(_ACTIVATIONS[name], gated=family.gated, alpha=alpha, limit=limit)
