"""`moe-jax run`: one layer on random tokens, with its backend, error, expert load and time."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from rich.console import Console

from moe_jax import MoE, Routing, choose_backend
from moe_jax.bench.cases import DTYPES, TOLERANCE, Shape, check_size
from moe_jax.bench.layer import normal
from moe_jax.bench.options import add_layer_options, full_scheme_name, token_count
from moe_jax.bench.timing import microseconds
from moe_jax.bench.trial import relative_error
from moe_jax.cli.progress import print_rows
from moe_jax.nn import MoEAux, QuantizedWeights
from moe_jax.quant.schemes import SCHEMES

_SMALL_LAYER = (256, 128, 8, 2)  # H, I, E, k
_LISTED_EXPERTS = 64


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="a checkpoint's folder or Hub id (default: a small random layer)")
    add("--layer", type=int, metavar="N", help="the checkpoint's layer, from 0")
    add("--tokens", type=token_count, default=256, help="default: %(default)s")
    add(
        "--scheme",
        type=full_scheme_name,
        choices=SCHEMES,
        help="quantise the layer's experts first",
    )
    add_layer_options(parser)


def main(args: argparse.Namespace, console: Console) -> int:
    layer = _layer(args.model, args.layer, jnp.dtype(DTYPES[args.dtype]), args.backend)
    source = "random weights" if args.model is None else f"{args.model}, layer {args.layer}"
    shape = Shape(
        source, layer.hidden_size, layer.intermediate_size, layer.num_experts, layer.top_k
    )
    check_size(shape, args.tokens)
    if args.scheme:
        layer = layer.quantized(args.scheme)
    x = normal(0, (args.tokens, layer.hidden_size), args.dtype)
    choice = choose_backend(x, layer.experts, backend=args.backend)

    graph, state = nnx.split(layer)  # jax.jit takes less of the host's time than nnx.jit.
    call = jax.jit(lambda state, x: _apply(nnx.merge(graph, state), x)[0])
    aux = nnx.jit(lambda layer, x: _apply(layer, x)[1])(layer, x)
    error = float(relative_error(call(state, x), _reference(layer, x, aux.routing)))
    schemes = _schemes(layer)
    tolerance = max(TOLERANCE[name] for name in (args.dtype, *schemes))
    verdict = "within" if error <= tolerance else "WRONG, beyond"

    rows = {
        "layer": f"{shape.name}: {shape.sizes}",
        **({"experts": " and ".join(schemes)} if schemes else {}),
        "input": f"{args.tokens} random tokens in {args.dtype}, on {jax.devices()[0].device_kind}",
        "backend": f"{choice.name}: {choice.reason}",
        "error": f"{error:.1e} against the float32 reference (relative L2; {verdict} {tolerance})",
        "load": _load(np.asarray(aux.counts)),
        "time": f"{microseconds(lambda: call(state, x)):.1f} µs a call, router included",
    }
    print_rows(console, rows)
    return int(error > tolerance)


def _layer(model: str | None, number: int | None, dtype: jnp.dtype, backend: str) -> MoE:
    if model is None:
        if number is not None:
            raise ValueError(f"--layer {number} needs a model: moe-jax run MODEL --layer {number}")
        return MoE(*_SMALL_LAYER, dtype=dtype, param_dtype=dtype, backend=backend, rngs=nnx.Rngs(0))
    if number is None:
        raise ValueError(f"Say which layer of {model} to run, as in --layer 0.")
    return MoE.from_pretrained(model, layer=number, dtype=dtype, backend=backend)


def _schemes(layer: MoE) -> list[str]:
    """Those of the routed and the shared experts, which may differ."""
    variables = nnx.state(layer, QuantizedWeights).values()
    return sorted({variable.get_value().scheme for variable in variables})


def _apply(layer: MoE, x: Float[Array, "T H"]) -> tuple[Float[Array, "T H"], MoEAux]:
    """A layer that routes by a hash table needs token ids too."""
    table = layer.hash_table
    token_ids = None if table is None else jnp.arange(len(x)) % len(table[...])
    return layer(x, token_ids=token_ids, return_aux=True)


@nnx.jit
def _reference(layer: MoE, x: Float[Array, "T H"], routing: Routing) -> Float[Array, "T H"]:
    """The routing is given, so that a near-tie which falls the other way is not an error."""
    twin = nnx.clone(layer)
    twin.backend, twin.dtype = "reference", jnp.float32
    return twin(x, routing=routing)


def _load(counts: Int[np.ndarray, " E"]) -> str:
    summary = (
        f"the busiest expert has {counts.max() / counts.mean():.2f} times the mean; "
        f"{np.sum(counts == 0)} of {len(counts)} have no tokens"
    )
    return summary if len(counts) > _LISTED_EXPERTS else f"{' '.join(map(str, counts))}\n{summary}"
