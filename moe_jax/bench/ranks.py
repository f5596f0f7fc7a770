"""The timed work of `bench --ranks`: `expert_parallel` over this process's devices."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from moe_jax import expert_parallel
from moe_jax.bench.cases import Case, check_size
from moe_jax.bench.layer import fused_moe_work, with_gradients
from moe_jax.bench.trial import Work
from moe_jax.parallel import Dispatcher
from moe_jax.parallel.layout import experts_per_rank


def mesh_of_ranks(ranks: int) -> Mesh:
    devices = jax.local_devices()
    if ranks > len(devices):
        hint = f" JAX_NUM_CPU_DEVICES={ranks} makes more." if devices[0].platform == "cpu" else ""
        raise ValueError(f"--ranks {ranks} needs as many devices; there are {len(devices)}.{hint}")
    return Mesh(devices[:ranks], ("expert",))


def expert_parallel_work(case: Case, backend: str, mesh: Mesh, dispatcher: Dispatcher) -> Work:
    """The case's tokens are one rank's, and its experts those of all."""
    experts_per_rank(case.shape.experts, mesh.size)
    check_size(case.shape, case.tokens * mesh.size)
    whole = fused_moe_work(dataclasses.replace(case, tokens=case.tokens * mesh.size), backend)
    layer = functools.partial(expert_parallel, mesh=mesh, dispatch=dispatcher, backend=backend)
    return whole._replace(
        weights=_split(whole.weights, mesh),
        batches=_split(whole.batches, mesh),
        step=functools.partial(with_gradients, layer),
        is_sharded=True,
    )


@functools.cache  # The dispatchers then share the program that draws their inputs.
def _split(draw: Callable[[], PyTree], mesh: Mesh) -> Callable[[], PyTree]:
    by_rank = NamedSharding(mesh, PartitionSpec("expert"))
    return lambda: jax.lax.with_sharding_constraint(draw(), by_rank)
