"""Print the whole Granite model's perplexity on a fixed text, with its experts in each scheme.

    python -m benchmarks.perplexity --out benchmarks/results/perplexity.json   # needs tokenizers

The text is one sequence, and every token but the first is scored. Only the experts are quantised,
by rounding to nearest; the rest of the model stays in bf16. On so short a text, rounding can lower
the perplexity by luck, so the change in loss comes with its standard error over the tokens. The
KL divergence from bf16's predictions, which luck cannot make negative, is the steadier measure.
"""

import argparse
import sys

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from benchmarks.markdown import markdown_table
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.results import versions
from notebooks.granite import MODEL, Granite

SCHEMES = ("fp8_block", "int8_channel", "int4_w4a16")
# Made up for this benchmark by a language model, so that Granite cannot have learnt it by heart.
TEXT = """\
The town had only one bridge, and every spring the river tried to take it away. When the snow \
melted in the hills, the water rose for three or four days, carrying branches, fence posts and \
sometimes a whole tree. The council paid a retired carpenter to stand on the bank with a long pole \
and push the largest pieces clear of the arches. He wrote the height of each flood in a notebook, \
and after twenty years he noticed that the floods were coming earlier than they used to.

A river floods when more water enters its channel than the channel can carry. Forests and marshes \
slow the rain on its way downhill, so that it arrives over several days. Roads and roofs do the \
opposite. The flow is the area of the cross-section multiplied by the speed of the water: a stream \
that is 10 metres wide and 2 metres deep, moving at 3 metres per second, carries 60 cubic metres \
every second.

His granddaughter typed the numbers into her computer and wrote a short function to smooth them:

def moving_average(values, window):
    averages = []
    for start in range(len(values) - window + 1):
        averages.append(sum(values[start : start + window]) / window)
    return averages

"So you were right," she said, turning the screen towards him. "It is about nine days earlier \
now." He looked at the line for a long time, and then asked whether she could print it, because he \
wanted to show it to the council before they decided how high to build the new bridge."""


def log_probabilities(model: Granite, tokens: Int[Array, " T"]) -> Float[np.ndarray, "T-1 V"]:
    """The model's prediction of every token but the first."""
    logits, _ = model(tokens[:-1])
    return np.asarray(jax.nn.log_softmax(logits), np.float64)


def figures(
    found: Float[np.ndarray, "T V"],
    baseline: Float[np.ndarray, "T V"],
    targets: Int[np.ndarray, " T"],
) -> dict[str, float]:
    """Score log-probabilities against the text and against a baseline's, in nats a token."""
    right = np.arange(len(targets)), targets
    change = baseline[right] - found[right]
    return {
        "perplexity": np.exp(-found[right].mean()),
        "loss_change": change.mean(),
        "loss_change_standard_error": change.std(ddof=1) / np.sqrt(len(change)),
        "kl_divergence": (np.exp(baseline) * (baseline - found)).sum(-1).mean(),
        "same_top_token": np.mean(found.argmax(-1) == baseline.argmax(-1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="auto", help="default: %(default)s")
    is_own = has_keys("model", "device", "backend", "versions", "tokens", "schemes")
    parser.add_argument("--out", type=output_argument(is_own), help="a JSON file for the figures")
    args = parser.parse_args()

    model = Granite(backend=args.backend)
    tokens = model.encode(TEXT)
    targets, baseline = np.asarray(tokens[1:]), log_probabilities(model, tokens)
    results = {"bf16": figures(baseline, baseline, targets)}
    for scheme in SCHEMES:
        print(scheme, file=sys.stderr)
        found = log_probabilities(model.quantized(scheme), tokens)
        results[scheme] = figures(found, baseline, targets)

    device = jax.devices()[0].device_kind
    print(f"{len(targets)} tokens scored, on {device}\n")
    rows = [
        [
            name,
            f"{row['perplexity']:.2f}",
            f"{row['loss_change']:+.3f} ± {row['loss_change_standard_error']:.3f}",
            f"{row['kl_divergence']:.4f}",
            f"{row['same_top_token']:.1%}",
        ]
        for name, row in results.items()
    ]
    header = ["Experts", "Perplexity", "Change in loss", "KL from bf16", "Same top token"]
    print(markdown_table(header, rows))
    if args.out:
        machine = {"device": device, "backend": args.backend, "versions": versions("flax")}
        document = {"model": MODEL, **machine, "tokens": len(targets), "schemes": results}
        args.out.save(document)


if __name__ == "__main__":
    end_on_ctrl_c()
    main()
