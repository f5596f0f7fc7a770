"""`lax.ragged_all_to_all` as its documentation defines it, from collectives that run anywhere."""

import jax
import jax.numpy as jnp


def emulated_ragged_all_to_all(
    operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name, **_
):
    """Slice i goes to rank i // (slices a rank), and lands at the offset that its sender gives.

    If the receiver's `recv_sizes` disagree with the senders, no row of its result can be trusted,
    so all are inverted.
    """
    operands = jax.lax.all_gather(operand, axis_name)  # [R, rows, H]
    starts, sizes, landings = (
        jax.lax.all_to_all(table, axis_name, 0, 0, tiled=True)
        for table in (input_offsets, send_sizes, output_offsets)
    )
    within = jnp.arange(len(output))[:, None] - landings
    inside = (within >= 0) & (within < sizes)  # [output rows, slices]
    run = inside.argmax(1)
    source_row = starts[run] + jnp.arange(len(output)) - landings[run]
    rows = operands[run // (len(sizes) // len(operands)), source_row]
    result = jnp.where(inside.any(1)[:, None], rows, output)
    is_sound = (
        (sizes == recv_sizes).all() & (inside.sum() == sizes.sum()) & (inside.sum(1) < 2).all()
    )
    return jnp.where(is_sound, result, 1 - result)
