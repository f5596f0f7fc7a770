"""Hash routing: a table picks each token's experts by its id in the vocabulary."""

from jaxtyping import Array, Int

from moe_jax.routing.record import checked_ids, integer_ids
from moe_jax.routing.sharding import like_leading


def look_up_experts(
    table: Int[Array, "vocab k"], token_ids: Int[Array, "..."] | None, token_shape: tuple[int, ...]
) -> Int[Array, "... k"]:
    """Each token's row of the table. An id outside the vocabulary gets -1 in every slot."""
    if token_ids is None:
        raise ValueError(f"This layer routes by hash: pass token_ids of shape {token_shape}.")
    token_ids = integer_ids(token_ids, "token_ids")
    if token_ids.shape != token_shape:
        raise ValueError(
            f"token_ids have shape {token_ids.shape}; they need one id per token: {token_shape}."
        )
    rows = table.at[checked_ids(token_ids, table.shape[0])]
    return rows.get(
        mode="fill", fill_value=-1, out_sharding=like_leading(token_ids, token_ids.ndim)
    )
