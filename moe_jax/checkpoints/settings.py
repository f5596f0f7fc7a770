"""Ways to read one of `MoE`'s arguments from config.json. A family's row is made of these."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

from moe_jax.activation import Activation
from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.limits import MAX_SIZE

T = TypeVar("T")

Reader: TypeAlias = Callable[[Config], T]

ACTIVATION_NAMES = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_SILU = {word: name for word, name in ACTIVATION_NAMES.items() if name == "silu"}


def size(
    *keys: str,
    default: int | None = None,
    null: int | None = None,
    least: int = 1,
    most: int = MAX_SIZE,
) -> Reader[int]:
    """A whole number under any of `keys`. Without a default or a meaning for null, it is needed."""

    def read(config: Config) -> int:
        config = _completed(config, keys, default, null)
        return config.count(*keys, least=least, most=most)

    return read


def optional_size(*keys: str, default: int = 0) -> Reader[int]:
    """As `size`, where 0 and null both mean that there is no such thing."""
    return size(*keys, default=default, null=0, least=0)


def setting(*keys: str, default: T, null: T | None = None) -> Reader[T]:
    """A value of the default's type, under any of `keys`."""

    def read(config: Config) -> T:
        config = _completed(config, keys, default, null)
        given = [key for key in keys if key in config or key in config.nulls]
        values = [config.get(key, type(default)) for key in given]
        if any(value != values[0] for value in values):
            raise ValueError(f"{config.path} has {' and '.join(given)}; these must agree.")
        return values[0]

    return read


def choice(key: str, default: Any, meanings: Mapping[Any, T]) -> Reader[T]:
    """What the key's value means. Null is a value only if `meanings` has None."""

    def read(config: Config) -> T:
        if key in config.nulls and None in meanings:
            return meanings[None]
        if (value := setting(key, default=default)(config)) not in meanings:
            known = ", ".join(str(known) for known in meanings if known is not None)
            raise ValueError(f"{config.path} has {key}={value!r:.80}. Known: {known}.")
        return meanings[value]

    return read


def bound(*keys: str) -> Reader[float | None]:
    """A positive number, or None where the config has 0, null or nothing for no bound."""

    def read(config: Config) -> float | None:
        if (value := setting(*keys, default=0.0, null=0.0)(config)) < 0:
            raise ValueError(f"{config.path} has {keys[0]}={value}; it must not be negative.")
        return value or None

    return read


def positive(key: str, default: float, *, or_zero: bool = False) -> Reader[float]:
    def read(config: Config) -> float:
        if (value := setting(key, default=default)(config)) < 0 or not (value or or_zero):
            config.refuse(key, "it must be positive" + " or 0" * or_zero)
        return value

    return read


def product(*factors: Reader[int]) -> Reader[int]:
    return lambda config: math.prod(factor(config) for factor in factors)


def within(key: str, reader: Reader[T]) -> Reader[T]:
    """Read from the object under `key`."""
    return lambda config: reader(config.with_defaults({key: {}}).section(key))


MOE_SIZE = size("moe_intermediate_size")


def renormalize(default: bool) -> Reader[bool]:
    return setting("norm_topk_prob", "moe_renormalize", default=default)


def scale(default: float, *keys: str) -> Reader[float]:
    return setting(*keys or ["routed_scaling_factor"], default=default)


def shared_experts(default: int, each: Reader[int] = MOE_SIZE) -> Reader[int]:
    """Several shared experts are one as wide as all of them."""
    keys = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    return product(each, optional_size(*keys, default=default))


def groups(count: int = 1, top: int = 1, null: int | None = None) -> dict[str, Reader[int]]:
    return {
        "num_groups": size("n_group", "num_expert_group", default=count, null=null),
        "top_groups": size("topk_group", default=top, null=null),
    }


def if_grouped(reader: Reader[int]) -> Reader[int]:
    is_grouped = choice("topk_method", "greedy", {"greedy": False, "group_limited_greedy": True})
    return lambda config: reader(config) if is_grouped(config) else 1


def score(key: str, default: str, *others: str) -> Reader[str]:
    return choice(key, default, {name: name for name in (default, *others)})


def named_activation(
    key: str = "hidden_act", default: str = "silu", *, gated: bool = True
) -> Reader[Activation]:
    name = choice(key, default, ACTIVATION_NAMES)
    return lambda config: Activation(name(config), gated=gated)


def clamped_silu(
    limit: Reader[float | None], clamp: Literal["after", "before"]
) -> Reader[Activation]:
    def read(config: Config) -> Activation:
        if (value := limit(config)) is None:
            return named_activation()(config)
        return Activation(choice("hidden_act", "silu", _SILU)(config), limit=value, clamp=clamp)

    return read


def gpt_oss_activation(config: Config) -> Activation:
    alpha, limit = setting("swiglu_alpha", default=1.702), positive("swiglu_limit", 7.0)
    return Activation(alpha=alpha(config), limit=limit(config))


def softcapped_silu(gate_key: str, up_key: str) -> Reader[Activation]:
    caps = positive(gate_key, 4.0), positive(up_key, 25.0)
    return lambda config: Activation(softcaps=(caps[0](config), caps[1](config)))


def _completed(config: Config, keys: tuple[str, ...], default: Any, null: Any) -> Config:
    """The keys as a config of their own, with the default if the file has none of them."""
    given = {key: config.values[key] for key in keys if key in config}
    nulls = {key: null for key in keys if key in config.nulls}
    return Config.of(config.path, given or nulls or ({} if default is None else {keys[0]: default}))
