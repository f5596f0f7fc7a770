"""Sharing out the tokens among a mesh's devices, whatever their number."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, Shaped

from moe_jax.routing.sharding import axis_names, names_in, split_further


@dataclasses.dataclass(frozen=True)
class TokenSplit:
    """How the tokens are divided.

    Attributes:
        spec: splits x's leading axes.
        uneven: mesh axes that divide none of those. Their devices all get the same tokens, and
            each takes a share of them, the last shares padded.
    """

    spec: PartitionSpec
    uneven: tuple[str, ...]

    @property
    def even(self) -> tuple[str, ...]:
        return names_in(self.spec)


def split_tokens(
    x: Shaped[Array, "... H"],
    mesh: Mesh | AbstractMesh,
    axes: list[str],
    token_spec: PartitionSpec | None,
) -> TokenSplit:
    """Divide the tokens over `axes`, keeping as much as possible of the way they lie already."""
    leading = x.shape[:-1]
    if token_spec is not None:
        unknown = {*names_in(token_spec)} - {*mesh.axis_names}
        if unknown or any(token_spec[len(leading) :]):
            raise ValueError(
                f"token_spec={token_spec} may split only the leading axes of x, whose shape is "
                f"{x.shape}, and only over the mesh's axes {mesh.axis_names}."
            )
    given = [*(jax.typeof(x).sharding.spec if token_spec is None else token_spec)][: len(leading)]
    # Each mesh axis tries the axis of x that it splits now, and failing that any other.
    wishes = [(n, i) for i, entry in enumerate(given) for n in axis_names(entry) if n in axes]
    wishes += [(name, i) for name in axes for i in range(len(leading))]
    spec = split_further(leading, [()] * len(leading), mesh, wishes)
    return TokenSplit(spec, tuple(name for name in axes if name not in names_in(spec)))


def take_share(tokens: Shaped[Array, "T n"], axes: tuple[str, ...], fill: int) -> Array:
    """This device's part of the tokens that all along `axes` hold."""
    if not axes:
        return tokens
    ways = jax.lax.axis_size(axes)
    padded = jnp.pad(tokens, ((0, -len(tokens) % ways), (0, 0)), constant_values=fill)
    return padded.reshape(ways, -1, tokens.shape[1])[jax.lax.axis_index(axes)]


def join_shares(share: Shaped[Array, "t ..."], axes: tuple[str, ...], tokens: int) -> Array:
    """Undo `take_share`."""
    if not axes:
        return share
    shares = jnp.zeros_like(share, shape=(jax.lax.axis_size(axes), *share.shape))
    shares = jax.lax.psum(shares.at[jax.lax.axis_index(axes)].set(share), axes)
    return shares.reshape(-1, *share.shape[1:])[:tokens]
