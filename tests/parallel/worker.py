"""One of two processes with two CPU devices each: `python -m tests.parallel.worker PORT INDEX`.

It checks the layer across both, says so, and then keeps exchanging until something stops it.
"""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

HEARTBEAT_SECONDS = 10
CHECKED = "all checks passed"


def main(port, index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # Gloo listens on the host name's address, and JAX has no setting that keeps it on loopback.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=index,
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
        initialization_timeout=60,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    from jax.experimental.multihost_utils import process_allgather

    from moe_jax import MoE
    from tests.checkpoints.folders import FIXTURES
    from tests.layers import assert_close
    from tests.parallel import meshes

    # Without NaN, since `device_put` checks that the processes' arrays are equal.
    mesh, layer = meshes.make_mesh(expert=4), jax.tree.map(np.nan_to_num, meshes.awkward_layer())
    placed, expected = meshes.lay_out(layer, mesh), meshes.on_one_device()(layer)
    assert not placed.experts.w2.is_fully_addressable
    for dispatch in meshes.DISPATCHERS:
        step = meshes.on_mesh(mesh, dispatch=dispatch, backend="reference")
        assert_close(process_allgather(step(placed), tiled=True), expected, meshes.EXACT)

    whole, split = (
        MoE.from_pretrained(FIXTURES / "mixtral", layer=1, mesh=m) for m in (None, mesh)
    )
    gathered = process_allgather(split.experts, tiled=True)
    jax.tree.map(np.testing.assert_array_equal, gathered, whole.experts)

    print(CHECKED, flush=True)
    while True:
        jax.block_until_ready(step(placed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
