"""The arithmetic that shares out a kernel's jobs, run as plain JAX."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.backends.mosaic.jobs import in_even_rounds
from moe_jax.backends.mosaic.schedule import make_schedule

BLOCKS = 132


def jobs_of_each_block(count):
    def numbers(_):
        queue = in_even_rounds(jnp.int32(count), BLOCKS)
        first = queue.after(queue.start, None)
        return queue.start, first, queue.stop, queue.after(first, None) - first

    starts, *ranges = np.array(jax.vmap(numbers, axis_name="block")(jnp.arange(BLOCKS)))
    assert (starts < 0).all()  # Or a block with no jobs would never be told so.
    return [range(*bounds) for bounds in zip(*ranges, strict=True)]


@pytest.mark.parametrize("count", [0, 1, 65, 132, 133, 180, 264, 265, 1000])
def test_even_rounds_give_each_job_to_one_block_with_no_extra_round(count):
    jobs = jobs_of_each_block(count)
    assert sorted(job for own in jobs for job in own) == list(range(count))
    assert max(map(len, jobs)) == -(-count // BLOCKS)


@pytest.mark.parametrize(("count", "working"), [(133, 67), (180, 90), (265, 89), (448, 112)])
def test_idle_blocks_lie_evenly_among_the_others(count, working):
    works = np.array([len(own) > 0 for own in jobs_of_each_block(count)])
    assert works.sum() == working
    assert np.ptp(works.reshape(-1, 12).sum(1)) <= 1


@pytest.mark.parametrize("tiles", [1, 5, 13, 17, 18, 25, 107])
def test_bands_cover_each_row_once_in_each_column(tiles):
    height, columns = 32, 3
    sizes = np.array([40, 0, tiles * height - 3, 7])
    schedule = make_schedule(jnp.array([0, *sizes.cumsum()]), int(sizes.sum()), height)
    refs = SimpleNamespace(table_gmem=schedule.table)
    numbers = jnp.arange(schedule.used[0] * columns)
    jobs = jax.vmap(lambda number: schedule.locate(refs, number, columns, 8))(numbers)

    visits = np.zeros((len(sizes), sizes.sum(), columns), int)
    for expert, first, rows, column in np.array(jobs).T:
        visits[expert, first : first + rows, column] += 1
    owns = np.arange(len(sizes))[:, None] == np.repeat(np.arange(len(sizes)), sizes)
    assert (visits == owns[..., None]).all()
