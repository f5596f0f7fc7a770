"""The arithmetic that shares out a kernel's work tiles, run as plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.backends.mosaic.schedule.queue import in_even_rounds
from moe_jax.backends.mosaic.schedule.work_tiles import make_schedule

CTAS = 132


def tiles_of_each_cta(count):
    def numbers(_):
        queue = in_even_rounds(jnp.int32(count), CTAS)
        first = queue.after(queue.start, None)
        return queue.start, first, queue.stop, queue.after(first, None) - first

    starts, *ranges = np.array(jax.vmap(numbers, axis_name="cta")(jnp.arange(CTAS)))
    assert (starts < 0).all()  # Or a CTA with no tiles would never be told so.
    return [range(*bounds) for bounds in zip(*ranges, strict=True)]


@pytest.mark.parametrize("count", [0, 1, 65, 132, 133, 180, 264, 265, 1000])
def test_even_rounds_give_each_tile_to_one_cta_with_no_extra_round(count):
    tiles = tiles_of_each_cta(count)
    assert sorted(tile for own in tiles for tile in own) == list(range(count))
    assert max(map(len, tiles)) == -(-count // CTAS)


@pytest.mark.parametrize(("count", "working"), [(133, 67), (180, 90), (265, 89), (448, 112)])
def test_idle_ctas_lie_evenly_among_the_others(count, working):
    works = np.array([len(own) > 0 for own in tiles_of_each_cta(count)])
    assert works.sum() == working
    assert np.ptp(works.reshape(-1, 12).sum(1)) <= 1


@pytest.mark.parametrize("tiles", [1, 5, 13, 17, 18, 25, 107])
def test_bands_cover_each_row_once_in_each_column(tiles):
    height, columns = 32, 3
    sizes = np.array([40, 0, tiles * height - 3, 7])
    schedule = make_schedule(jnp.array([0, *sizes.cumsum()]), int(sizes.sum()), height)
    numbers = jnp.arange(schedule.used[0] * columns)
    work = jax.vmap(lambda number: schedule.locate(number, columns, 8))(numbers)

    visits = np.zeros((len(sizes), sizes.sum(), columns), int)
    for expert, first, rows, column in np.array(work).T:
        visits[expert, first : first + rows, column] += 1
    owns = np.arange(len(sizes))[:, None] == np.repeat(np.arange(len(sizes)), sizes)
    assert (visits == owns[..., None]).all()
