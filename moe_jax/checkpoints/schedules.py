"""Which of a model's layers have experts."""

from collections.abc import Callable
from typing import Literal

from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.limits import MAX_LAYERS
from moe_jax.checkpoints.settings import setting, size

# What a layer is: MoE with a learned choice, MoE with a hash table, or anything else.
LayerKind = Literal["moe", "hash", "dense"]

# The kinds of all layers, for a config that does not list them itself.
Schedule = Callable[[Config], list[LayerKind]]

_LISTED: dict[str | int, LayerKind] = {
    "sparse": "moe",
    "moe": "moe",
    "hash_moe": "hash",
    "dense": "dense",
    1: "moe",
    0: "dense",
}


def layer_kinds(config: Config, schedule: Schedule) -> list[LayerKind]:
    if "mlp_layer_types" in config:
        return _listed(config, "mlp_layer_types", str)
    if isinstance(config.values.get("moe_layer_freq"), list):
        return _listed(config, "moe_layer_freq", int)
    return schedule(config)


def every_layer(config: Config) -> list[LayerKind]:
    return _moe_where(config, lambda n: True)


def after_dense(default: int, key: str = "first_k_dense_replace") -> Schedule:
    def schedule(config: Config) -> list[LayerKind]:
        first = size(key, default=default, least=0)(config)
        step = size("moe_layer_freq", default=1, null=1)(config)
        return _moe_where(config, lambda n: n >= first and n % step == 0)

    return schedule


def all_but(*default: int) -> Schedule:
    def schedule(config: Config) -> list[LayerKind]:
        step = size("decoder_sparse_step", default=1)(config)
        key = "mlp_only_layers"
        dense = set(config.get_list(key, int) if key in config else default)
        return _moe_where(config, lambda n: (n + 1) % step == 0 and n not in dense)

    return schedule


def deepseek_v4(config: Config) -> list[LayerKind]:
    hashed = size("num_hash_layers", default=3, null=3, least=0)(config)
    return ["hash" if n < hashed else "moe" for n in range(_count(config))]


def ernie(config: Config) -> list[LayerKind]:
    first = size("moe_layer_start_index", default=1, least=0)(config)
    last = size("moe_layer_end_index", default=-1, least=-1)(config)
    step = size("moe_layer_interval", default=1)(config)
    return _moe_where(config, lambda n: (n + 1) % step == 0 and first <= n and not 0 <= last < n)


def gemma(config: Config) -> list[LayerKind]:
    has_experts = setting("enable_moe_block", default=False)(config)
    return _moe_where(config, lambda n: has_experts)


def granite_hybrid(config: Config) -> list[LayerKind]:
    has_experts = size("num_local_experts", least=0)(config) > 0
    return _moe_where(config, lambda n: has_experts)


def jamba(config: Config) -> list[LayerKind]:
    period = size("expert_layer_period", default=2)(config)
    offset = size("expert_layer_offset", default=1, least=0)(config)
    has_experts = size("num_experts", "num_local_experts")(config) > 1
    return _moe_where(config, lambda n: has_experts and n % period == offset)


def llama4(config: Config) -> list[LayerKind]:
    if "moe_layers" in config:
        return _moe_where(config, set(config.get_list("moe_layers", int)).__contains__)
    step = size("interleave_moe_layer_step", default=1)(config)
    return _moe_where(config, lambda n: (n + 1) % step == 0)


def longcat(config: Config) -> list[LayerKind]:
    """Its `num_hidden_layers` counts the two attentions of each layer."""
    return ["moe"] * config.count("num_layers", most=MAX_LAYERS)


def nemotron(config: Config) -> list[LayerKind]:
    key = "layers_block_type" if "layers_block_type" in config else "hybrid_override_pattern"
    kinds = config.get_list(key, str) if key == "layers_block_type" else config.get(key, str)
    _check_length(config, key, len(kinds))
    return ["moe" if kind in ("moe", "E") else "dense" for kind in kinds]


def step(config: Config) -> list[LayerKind]:
    key = "moe_layers_enum"
    if key not in config:
        return after_dense(3)(config)
    if isinstance(config.values[key], str):
        numbers = {word.strip() for word in config.get(key, str).split(",", MAX_LAYERS)}
    else:
        numbers = set(map(str, config.get_list(key, int)))
    return _moe_where(config, lambda n: str(n) in numbers)


def _listed(config: Config, key: str, kind: type[str] | type[int]) -> list[LayerKind]:
    """A list may go on past the model's layers, with its draft layers."""
    _check_length(config, key, len(config.get(key, list)))
    listed: list[str] | list[int] = config.get_list(key, kind)  # type: ignore[assignment]
    count = _count(config, default=len(listed))
    if len(listed) < count or not set(listed) <= set(_LISTED):
        known = ", ".join(str(known) for known in _LISTED if isinstance(known, kind))
        config.refuse(key, f"each of the {count} layers needs one of {known}")
    return [_LISTED[item] for item in listed[:count]]


def _check_length(config: Config, key: str, length: int) -> None:
    if not 1 <= length <= MAX_LAYERS:
        config.refuse(key, f"it must describe at least one layer, and the limit is {MAX_LAYERS}")


def _count(config: Config, default: int | None = None) -> int:
    return size("num_hidden_layers", "n_layers", default=default, most=MAX_LAYERS)(config)


def _moe_where(config: Config, is_moe: Callable[[int], bool]) -> list[LayerKind]:
    return ["moe" if is_moe(n) else "dense" for n in range(_count(config))]
