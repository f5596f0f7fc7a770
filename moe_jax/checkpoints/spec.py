"""From config.json and a family's row in the table to the settings of one layer."""

import dataclasses
import warnings

from moe_jax.activation import Activation
from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.family import Family
from moe_jax.checkpoints.settings import ACTIVATION_NAMES
from moe_jax.routing.scores import Score
from moe_jax.routing.selection import GroupScore, Selection

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The arguments of `MoE` that a checkpoint fixes."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    activation: Activation
    score: Score = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_groups: int = 1
    group_score: GroupScore | None = None
    scale: float = 1.0
    logit_cap: float | None = None
    sparsemixer: float | None = None
    weight_on_input: bool = False
    use_bias: bool = False
    use_router_bias: bool = False
    use_router_norm: bool = False
    use_selection_bias: bool = False
    use_expert_scale: bool = False
    hash_vocab_size: int = 0
    identity_experts: int = 0
    latent_size: int = 0
    use_latent_norm: bool = False
    norm_eps: float = 1e-6
    shared_size: int = 0
    shared_activation: Activation | None = None
    shared_scale: float = 1.0
    use_shared_bias: bool = False
    use_shared_gate: bool = False

    def state_shapes(self) -> dict[str, Shape]:
        """The entries of the layer's state, by `MoE`'s names."""
        return {entry: shape for entry, shape in self.all_entries().items() if shape}

    def all_entries(self) -> dict[str, Shape | None]:
        """With None for those that the layer lacks."""
        experts, hidden, inner = self.num_experts, self.hidden_size, self.intermediate_size
        choices, width = experts + self.identity_experts, self.latent_size or hidden
        parts, shared = (2,) if self.activation.gated else (), self.shared_size
        entries = {
            "router": (True, (choices, hidden)),
            "router_bias": (self.use_router_bias, (choices,)),
            "router_norm": (self.use_router_norm, (hidden,)),
            "selection_bias": (self.use_selection_bias, (choices,)),
            "expert_scale": (self.use_expert_scale, (choices,)),
            "hash_table": (self.hash_vocab_size, (self.hash_vocab_size, self.top_k)),
            "w13": (True, (experts, *parts, inner, width)),
            "w2": (True, (experts, width, inner)),
            "b13": (self.use_bias, (experts, *parts, inner)),
            "b2": (self.use_bias, (experts, width)),
            "latent_in": (self.latent_size, (width, hidden)),
            "latent_norm": (self.use_latent_norm, (width,)),
            "latent_out": (self.latent_size, (hidden, width)),
            "shared_w13": (shared, (*parts, shared, hidden)),
            "shared_w2": (shared, (hidden, shared)),
            "shared_b13": (self.use_shared_bias, (*parts, shared)),
            "shared_b2": (self.use_shared_bias, (hidden,)),
            "shared_gate": (self.use_shared_gate, (1, hidden)),
        }
        return {entry: shape if exists else None for entry, (exists, shape) in entries.items()}


def layer_spec(config: Config, family: Family, layer: int, *, hashed: bool) -> LayerSpec:
    config = _at_layer(config, family.by_layer, layer)
    read = {name: how(config) if callable(how) else how for name, how in family.arguments.items()}
    if hashed:
        read |= {"hash_vocab_size": config.count("vocab_size"), "use_selection_bias": False}
    if not read.get("shared_size"):
        read = {name: value for name, value in read.items() if "shared" not in name}
    if not read.get("latent_size"):
        read.pop("use_latent_norm", None)
    if read.get("shared_activation") == read["activation"]:
        del read["shared_activation"]
    spec = LayerSpec(**read)
    try:
        selection = Selection(spec.top_k, spec.num_groups, spec.top_groups, spec.group_score)
        selection.check(spec.num_experts + spec.identity_experts)
    except ValueError as error:
        raise ValueError(f"{config.path} describes an impossible router: {error}") from error
    _warn_of_what_is_ignored(config, spec)
    return spec


def _at_layer(config: Config, keys: tuple[str, ...], layer: int) -> Config:
    """With this layer's item in place of each list. A draft layer may have none."""
    items = {}
    for key in keys:
        if isinstance(values := config.values.get(key), list):
            if len(values) < config.count("num_hidden_layers"):
                config.refuse(key, "it needs a value for each layer")
            items[key] = values[layer] if layer < len(values) else None
    return Config.of(config.path, {**dict.fromkeys(config.nulls), **config.values, **items})


def _warn_of_what_is_ignored(config: Config, spec: LayerSpec) -> None:
    """Keys that mean something in one family turn up in the configs of others."""
    used: dict[str, object] = {
        **dict.fromkeys(("scoring_func", "score_func", "score_function"), spec.score),
        **dict.fromkeys(("moe_router_activation", "moe_router_activation_func"), spec.score),
        **dict.fromkeys(("norm_topk_prob", "route_norm", "norm_expert_weight"), spec.renormalize),
        "routed_scaling_factor": spec.scale,
        "swiglu_alpha": spec.activation.alpha,
        "swiglu_limit": spec.activation.limit,
    }
    given = dict(config.values)
    if (name := ACTIVATION_NAMES.get(str(given.get("hidden_act")))) and spec.activation.gated:
        used["hidden_act"], given["hidden_act"] = spec.activation.name, name
    for key, value in used.items():
        if key in given and given[key] != value:
            warnings.warn(
                f"{config.path} has {key}={config.values[key]!r:.80}, which transformers does not "
                f"obey for this model_type. Using {value!r}, as it does.",
                stacklevel=2,
            )
