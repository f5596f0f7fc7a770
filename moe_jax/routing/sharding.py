"""The `out_sharding` that an explicit mesh demands where it cannot infer one."""

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array


def like_leading(array: Array, axes: int) -> NamedSharding | None:
    """Split the first `axes` axes as `array`'s are, and no others. None off an explicit mesh."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:axes]))


def reshard_like(value: Array, array: Array, axes: int) -> Array:
    """Give `value` the sharding `like_leading(array, axes)`."""
    sharding = like_leading(array, axes)
    return value if sharding is None else jax.sharding.reshard(value, sharding)
