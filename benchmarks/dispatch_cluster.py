"""What a rank sends and holds on a cluster of H100s, read from programs compiled for one.

    JAX_PLATFORMS=cpu python -m benchmarks.dispatch_cluster --out dispatch_cluster.json

It needs the `cuda` extra, but no GPU, and runs nothing. The layer is DeepSeek-V3's, in bfloat16
on the Mosaic kernels, and the bytes are those of the forward pass's first round.
"""

import argparse
import math
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from benchmarks.markdown import markdown_table
from moe_jax import Experts, Routing, expert_parallel
from moe_jax.bench.options import positive
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.parallel import AllGather, Dispatcher, LowLatency, Normal, Prefill, Standard

HIDDEN, INNER, EXPERTS, TOP_K, PER_HOST = 7168, 2048, 256, 8, 8
_H100 = """
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
    gpu_device_info {
        cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
        driver_version: "13.0.0" runtime_version: "13.0.0"
        core_count: 132 fpus_per_core: 128 threads_per_warp: 32 clock_rate_ghz: 1.98
        threads_per_block_limit: 1024 threads_per_core_limit: 2048
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472 l2_cache_size: 52428800
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: 3350000000000 device_memory_size: 85000000000
    }"""
_KINDS = "ragged-all-to-all|all-to-all|all-gather|reduce-scatter|all-reduce"


class Setup(NamedTuple):
    dispatcher: Dispatcher
    tokens: int = 4096  # Of a rank.
    two_levels: bool = False


TWO_LEVELS = "`Normal(headroom=1.25)`, two levels"
SETUPS = {
    "`Normal()`": Setup(Normal()),
    "`Normal(headroom=1.25)`": Setup(Normal(headroom=1.25)),
    TWO_LEVELS: Setup(Normal(headroom=1.25), two_levels=True),
    "The same with `fp8=True`": Setup(Normal(headroom=1.25, fp8=True), two_levels=True),
    '`Normal(transport="ragged")`': Setup(Normal(transport="ragged")),
    "`Prefill(headroom=1.25)`": Setup(Prefill(headroom=1.25)),
    "`AllGather(headroom=1.25)`": Setup(AllGather(headroom=1.25)),
    "`Normal()`, decoding": Setup(Normal(), 128),
    "`LowLatency()`": Setup(LowLatency(), 128),
    '`LowLatency(transport="ragged")`': Setup(LowLatency(transport="ragged"), 128),
    "`Standard()`": Setup(Standard(), 128),
}


def cluster(hosts: int) -> np.ndarray:
    """Devices [hosts, 8] to compile for."""
    shape = f"{hosts}x1x{PER_HOST}"
    found = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=shape)
    return np.reshape(found.devices, (hosts, PER_HOST))


def lowered(setup: Setup, mesh: Mesh | AbstractMesh, backend: str = "mosaic") -> jax.stages.Lowered:
    """The forward pass, with the tokens and the experts split over all of the mesh's axes."""
    axis: Any = tuple(mesh.axis_names)
    split, tokens = NamedSharding(mesh, PartitionSpec(axis)), setup.tokens * mesh.size

    def array(*shape: int, dtype: str = "bfloat16") -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=split)

    def layer(*inputs: Any) -> Any:
        return expert_parallel(
            *inputs, mesh=mesh, axis=axis, dispatch=setup.dispatcher, backend=backend
        )

    routing = Routing(array(tokens, TOP_K, dtype="int32"), array(tokens, TOP_K, dtype="float32"))
    experts = Experts(array(EXPERTS, 2, INNER, HIDDEN), array(EXPERTS, HIDDEN, INNER))
    traced = jax.jit(layer).trace(array(tokens, HIDDEN), routing, experts)
    return traced.lower(lowering_platforms=("cuda",))


def bytes_sent(program: str) -> tuple[float, float]:
    """By one rank to other hosts, and within its own, outside the loop over later rounds.

    A gather or a sum counts as the least that it must send between hosts, shared among a host's
    ranks. A ragged exchange counts as nothing: only the routing says what it sends.
    """
    across = within = 0.0
    for line in program.partition("\nENTRY")[2].splitlines():
        found = re.search(rf"= (.*?) ({_KINDS})(-start)?\(", line)
        if not found or found[2] == "ragged-all-to-all":
            continue
        results, kind, is_started = found.groups()
        ranks = _first_group(line)
        hosts = len({rank // PER_HOST for rank in ranks})
        if is_started:  # Its type begins with its operands'.
            results = results.partition("), ")[2]
        size = sum(_bytes(*it) for it in re.findall(r"([a-z]+\d*)\w*\[([\d,]*)\]", results))
        size *= {"reduce-scatter": len(ranks), "all-reduce": 2}.get(kind, 1)
        leaving = size * (1 - 1 / hosts) / (1 if kind == "all-to-all" else len(ranks) / hosts)
        across, within = across + leaving, within + size * (1 - 1 / len(ranks)) - leaving
    return across, within


def _first_group(line: str) -> list[int]:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return _numbers(listed[1])
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", line):
        sides, order = _numbers(counted[2]), _numbers(counted[3] or "") or None
        ranks = np.arange(math.prod(sides)).reshape(sides).transpose(order)
        return ranks.ravel()[: int(counted[1])].tolist()
    if named := re.search(r"replica_groups=mesh\[([^\]]+)\] \{([\w', ]+)\}", line):
        sizes = {name: int(size) for name, size in re.findall(r"('\w+')=(\d+)", named[1])}
        ranks = np.arange(math.prod(sizes.values())).reshape(*sizes.values())
        return np.ravel(ranks[*(slice(None) if name in named[2] else 0 for name in sizes)]).tolist()
    raise ValueError(f"Cannot read the replica groups of: {line.strip()[:300]}")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _bytes(dtype: str, shape: str) -> int:
    return math.prod(_numbers(shape)) * (_numbers(dtype) or [8])[0] // 8


def measure(setup: Setup, hosts: int) -> dict[str, float]:
    devices = cluster(hosts)
    mesh = (
        Mesh(devices, ("host", "local")) if setup.two_levels else Mesh(devices.ravel(), ("expert",))
    )
    compiled = lowered(setup, mesh).compile()
    across, within = bytes_sent(compiled.as_text())
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return {"across_mb": across / 1e6, "within_mb": within / 1e6, "scratch_mb": scratch / 1e6}


def table(rows: Sequence[dict[str, Any]]) -> str:
    """MB to other hosts / within the host / of scratch."""
    sizes = list(dict.fromkeys(row["ranks"] for row in rows))
    cells = {
        (row["setup"], row["ranks"]): " / ".join(
            f"{row[f'{name}_mb']:,.0f}" for name in ("across", "within", "scratch")
        )
        for row in rows
    }
    body = [
        [name, str(setup.tokens), *(cells.get((name, ranks), "–") for ranks in sizes)]
        for name, setup in SETUPS.items()
    ]
    return markdown_table(["Dispatcher", "T", *(f"{ranks} ranks" for ranks in sizes)], body)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--hosts", nargs="+", type=positive, default=[1, 8, 32], help="of 8 GPUs; default: 1 8 32")
    add("--out", type=output_argument(has_keys("jax", "cases")), help="a JSON file")
    args = parser.parse_args(argv)
    warnings.filterwarnings("ignore", "transport='ragged' crosses hosts")  # The table shows it.

    cases = [
        (name, hosts)
        for hosts in args.hosts
        for name, setup in SETUPS.items()
        if hosts > 1 or not setup.two_levels
    ]
    rows = []
    for name, hosts in cases:
        found = {key: round(mb, 1) for key, mb in measure(SETUPS[name], hosts).items()}
        rows.append({"setup": name, "ranks": hosts * PER_HOST} | found)
        if args.out:
            args.out.save({"jax": jax.__version__, "cases": rows}, finished=len(rows) == len(cases))
    print(table(rows))
    return 0


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
