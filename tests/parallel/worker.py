"""One process of a cluster on the loopback interface: `python -m tests.parallel.worker JOB INDEX`.

It runs the job's cases, saves its own shards of their results, and says so. If the job asks, it
then keeps exchanging until something stops it.
"""

import functools
import json
import pathlib
import signal
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxlib import _jax

from moe_jax import quantize
from moe_jax.parallel import AllGather, Normal, Prefill, Standard, expert_shardings
from tests.layers import Layer, in_float32
from tests.parallel.meshes import awkward_layer, on_mesh

HEARTBEAT_SECONDS, LIFETIME_SECONDS = 10, 270
SAVED = "all results saved"


class Case(NamedTuple):
    dispatch: Any
    sizes: dict | None = None  # By default, every device is a rank.
    axes: dict = {}  # noqa: RUF012 (it is only read)
    weights: str | None = None  # "float32" or a scheme. By default they are as x is.


# With a headroom of 1, `awkward_layer` takes several rounds even on two ranks.
CASES = {
    "standard": Case(Standard(headroom=1)),
    "normal": Case(Normal(headroom=1)),
    "prefill": Case(Prefill(headroom=1)),
    "low_latency": Case("low_latency"),
    "all_gather": Case(AllGather(headroom=1)),
    "ragged": Case(Normal(headroom=1, transport="ragged")),
    "two levels": Case(Normal(headroom=1), {"host": 2, "local": 2}, {"axis": ("host", "local")}),
    "fsdp": Case("normal", {"fsdp": 2, "expert": 2}, {"fsdp_axis": "fsdp"}, "float32"),
    "fp8": Case(Normal(fp8=True), weights="fp8_block"),
    "int4": Case("prefill", weights="int4_w4a16"),
}


class Job(NamedTuple):
    platform: str
    processes: int
    devices_each: int
    cases: list[str]
    lingers: bool
    port: int = 0
    folder: str = ""

    @property
    def devices(self):
        return self.processes * self.devices_each


def layer_of(job, name):
    """On the host, and the same in every process."""
    dtype, weights = "bfloat16" if job.platform == "cuda" else "float32", CASES[name].weights
    layer = awkward_layer(64 * job.devices, 4 * job.devices, 4, 256, 128, dtype=dtype, bias=False)
    if weights == "float32":
        return layer._replace(experts=in_float32(layer.experts))
    if weights:
        experts = jax.jit(quantize, static_argnums=1)(layer.experts, weights)
        return layer._replace(experts=jax.device_get(experts))
    return layer


def compiled_step(job, name):
    dispatch, sizes, axes, _ = CASES[name]
    sizes, layer = sizes or {"expert": job.devices}, layer_of(job, name)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), [*sizes.values()]), tuple(sizes))
    by_token = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    shardings = Layer(by_token, by_token, expert_shardings(layer.experts, mesh, **axes))
    placed = jax.tree.map(
        lambda array, to: jax.make_array_from_callback(array.shape, to, array.__getitem__),
        layer,
        jax.tree.broadcast(shardings, layer),
    )
    backend = "mosaic" if job.platform == "cuda" else "reference"
    step = on_mesh(mesh, dispatch=dispatch, backend=backend, **axes)
    return functools.partial(step.lower(placed).compile(), placed)


def own_part(array):
    """The whole array, with NaN where this process holds none of it."""
    whole = np.full(array.shape, np.nan, np.float32)
    for shard in array.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def check_reading(mesh):
    from moe_jax import MoE
    from tests.checkpoints.folders import FIXTURES

    whole, split = (
        MoE.from_pretrained(FIXTURES / "mixtral", layer=1, mesh=m).w2[...] for m in (None, mesh)
    )
    assert not split.is_fully_addressable
    for shard in split.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(whole)[shard.index])


def join(job, index):
    jax.config.update("jax_platforms", job.platform)
    if job.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", job.devices_each)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        # Gloo listens on the host name's address, and JAX has no setting that keeps it on loopback.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
    jax.distributed.initialize(
        f"127.0.0.1:{job.port}",
        num_processes=job.processes,
        process_id=index,
        local_device_ids=[0] if job.platform == "cuda" else None,
        coordinator_bind_address=f"127.0.0.1:{job.port}",
        cluster_detection_method="deactivate",
        initialization_timeout=90,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def main(job, index):
    signal.alarm(LIFETIME_SECONDS)  # It ends the process even inside a collective.
    join(job, index)
    # All first, or a rank that is ahead would spin on the GPU that the others need.
    steps = {name: compiled_step(job, name) for name in job.cases}
    for name, step in steps.items():
        np.savez(pathlib.Path(job.folder, f"{name} {index}"), **jax.tree.map(own_part, step()))
    if job.lingers:
        check_reading(jax.sharding.Mesh(jax.devices(), ("expert",)))
    print(SAVED, flush=True)
    while job.lingers:
        jax.block_until_ready(step())


if __name__ == "__main__":
    main(Job(*json.loads(sys.argv[1])), int(sys.argv[2]))
