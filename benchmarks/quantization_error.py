"""Print each scheme's size, and its error on Granite's layers with their real activations.

    python -m benchmarks.quantization_error          # needs torch and transformers

transformers runs the model on a text, and each MoE block's input is kept. Every layer is then
quantised, by rounding to nearest, and run in bf16 on that input. The error is the relative L2
distance from the unquantised layer in float32, with the same routing.
"""

import argparse
import collections
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jaxtyping import Float

from benchmarks.markdown import markdown_table
from moe_jax import Experts, MoE, fused_moe, quantize
from moe_jax.bench.trial import in_float32, relative_error

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = """The ferry left at 6:40, before the bakery opened, and by noon the island was out of bread.
Nadie en el pueblo recordaba un invierno tan largo; der Hafen blieb bis zum März gefroren.

def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

A tank that fills at 12 litres a minute and drains at 4 gains 480 litres in an hour. Enzymes speed
up a reaction by lowering its activation energy, and are not used up by it."""

# The label, the scheme, and its options.
_VARIANTS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("", "fp8_tensor", {}),
    ("", "fp8_channel", {}),
    ("", "fp8_block", {}),
    ("", "int8_channel", {}),
    ("", "int8_block", {}),
    ("", "int8_w8a16", {}),
    (", groups of 128", "int8_w8a16", {"group_size": 128}),
    ("", "int4_w4a16", {}),
    (", zero points", "int4_w4a16", {"zero_points": True}),
    (", groups of 32", "int4_w4a16", {"group_size": 32}),
    (", groups of 32, zero points", "int4_w4a16", {"group_size": 32, "zero_points": True}),
    ("", "mxfp4", {}),
    ("", "nvfp4", {}),
    ("", "int4_w4a8", {}),
    ("", "mxfp4_w4a8", {}),
)


@torch.no_grad()
def _block_inputs() -> list[Float[np.ndarray, "T H"]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).model
    seen: list[np.ndarray] = []
    for layer in model.layers:
        layer.block_sparse_moe.register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0][0].float().numpy())
        )
    model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return seen


def _variants(experts: Experts) -> Iterator[tuple[str, Experts]]:
    yield "bf16", experts
    for label, scheme, options in _VARIANTS:
        yield f"`{scheme}`{label}", quantize(experts, scheme, **options)


def _bits_per_weight(experts: Experts) -> float:
    weights = np.prod(experts.w13.shape) + np.prod(experts.w2.shape)
    return 8 * sum(leaf.nbytes for leaf in jax.tree.leaves(experts)) / weights


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="auto", help="default: %(default)s")
    backend = parser.parse_args().backend
    run = jax.jit(lambda *arguments: fused_moe(*arguments, backend=backend))
    routing_of = jax.jit(lambda layer, x: layer(x, return_aux=True)[1].routing)

    inputs = _block_inputs()
    errors, bits = collections.defaultdict(list), {}
    for number, x in enumerate(inputs):
        print(f"layer {number}", file=sys.stderr)
        layer = MoE.from_pretrained(MODEL, layer=number)
        routing = routing_of(layer, x)
        exact = run(x, routing, in_float32(layer.experts))
        for name, experts in _variants(layer.experts):
            y = run(x.astype(jnp.bfloat16), routing, experts)
            errors[name].append(float(relative_error(y, exact)))
            bits[name] = _bits_per_weight(experts)

    print(f"{len(inputs)} layers, {len(inputs[0])} tokens, on {jax.devices()[0].device_kind}\n")
    rows = [
        [name, f"{bits[name]:.2f}", f"{statistics.median(found):.1%}", f"{max(found):.1%}"]
        for name, found in errors.items()
    ]
    print(markdown_table(["Scheme", "Bits a weight", "Median error", "Worst layer"], rows))


if __name__ == "__main__":
    main()
