"""Time a first call: tracing, lowering and compiling, each case in a new process.

python -m benchmarks.compile_time --out compile_time.json
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import time

import jax

from moe_jax import Experts, Routing, fused_moe, quantize
from moe_jax.bench.cases import SHAPES, Case
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.results import versions

_QWEN = SHAPES["qwen3-30b"]
_CASES = {
    "bf16, 1 token": (Case(_QWEN, 1), 1),
    "bf16, 8192 tokens": (Case(_QWEN, 8192), 1),
    "bf16, 8192 tokens, 48 layers": (Case(_QWEN, 8192), 48),
    "bf16, 8192 tokens, mixtral": (Case(SHAPES["mixtral"], 8192), 1),
    "fp8_block, 8192 tokens": (Case(_QWEN, 8192, "fp8_block"), 1),
    "int4, 8192 tokens": (Case(_QWEN, 8192, "int4_w4a16"), 1),
    "bf16, 8192 tokens, with gradients": (Case(_QWEN, 8192, backward=True), 1),
}


def seconds_to_compile(case: Case, layers: int) -> float:
    _, hidden, inner, count, top_k = case.shape
    array, slots = functools.partial(jax.ShapeDtypeStruct, dtype="bfloat16"), (case.tokens, top_k)
    routing = Routing(array(slots, dtype="int32"), array(slots, dtype="float32"))
    experts = Experts(array((count, 2, inner, hidden)), array((count, hidden, inner)))
    if case.is_quantized:
        experts = jax.eval_shape(functools.partial(quantize, scheme=case.scheme), experts)

    def model(x: jax.Array, stack: list[Experts], routing: Routing) -> jax.Array:
        return functools.reduce(lambda x, experts: fused_moe(x, routing, experts), stack, x)

    def loss(*arguments: jax.Array) -> jax.Array:
        return (model(*arguments) ** 2).sum()

    jax.devices()  # Starting the device is not compiling.
    began = time.perf_counter()
    function = jax.jit(jax.grad(loss, (0, 1)) if case.backward else model)
    function.lower(array((case.tokens, hidden)), [experts] * layers, routing).compile()
    return round(time.perf_counter() - began, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    output = output_argument(has_keys("device", "versions", "seconds"))
    parser.add_argument("--out", type=output, help="a JSON file for the results")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    processes = min(len(_CASES), max(1, (os.cpu_count() or 1) // 2))
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(processes, end_on_ctrl_c, maxtasksperchild=1) as pool:
        times = pool.starmap(seconds_to_compile, _CASES.values(), chunksize=1)
    seconds = dict(zip(_CASES, times, strict=True))
    document = {"device": jax.devices()[0].device_kind, "versions": versions(), "seconds": seconds}
    print(json.dumps(document, indent=1))
    if args.out:
        args.out.save(document)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:  # It has stopped the pool on its way here.
        sys.exit(130)
