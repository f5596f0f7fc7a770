"""Draw saved results beside the floor and every peer, and print them as Markdown tables.

python -m benchmarks.chart benchmarks/results/{forward,backward}.json --out docs/comparison.svg
"""

import argparse
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import PercentFormatter

from benchmarks.standings import LEGEND, PEER_NAMES, Standings, Times, headline, standings_of, table
from moe_jax.bench.cases import Case
from moe_jax.bench.options import path_argument
from moe_jax.bench.results import OURS, Results
from moe_jax.files import write_whole

# A peer has one look in every row. Most colours are Okabe and Ito's, for colour-blind readers.
_COLOURS = ("#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#8C6D31", "#AA3377", "#000000")
_COLOURS += ("#777777",) * 2  # For those that time their GEMMs alone.
_LOOKS = dict(zip(PEER_NAMES, zip(_COLOURS, "s^DvPhX+x", strict=True), strict=True))
_OUR_COLOUR, _LOSS_COLOUR = "#0072B2", "#D55E00"
_STYLE = {"font.size": 9, "svg.hashsalt": OURS}  # With a salt, equal results give an equal file.
_ROW_INCHES = 2.9


def draw(rows: Sequence[Standings]) -> Figure:
    """A row of panels for each of `rows`, and a panel for each shape."""
    figure = Figure(figsize=(13, _ROW_INCHES * len(rows) + 0.4), layout="constrained")
    figure.suptitle(
        "The hardware's floor over the time taken; higher is faster. "
        "Under each token count is moe-jax's time in µs."
    )
    for row, canvas in zip(rows, figure.subfigures(len(rows), squeeze=False).flat, strict=True):
        _draw_row(canvas, row)
    return figure


def save(make: Callable[[], Figure], path: Path) -> None:
    picture = io.BytesIO()
    with mpl.rc_context(_STYLE):
        make().savefig(picture, format=path.suffix[1:], dpi=120, metadata={"Date": None})
    write_whole(path, picture.getvalue())


def _draw_row(canvas: SubFigure, row: Standings) -> None:
    shapes = list(dict.fromkeys(case.shape for case in row.ours))
    panels = canvas.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    legend = {}
    for shape, axes in zip(shapes, panels, strict=True):
        cases = sorted((case for case in row.ours if case.shape == shape), key=lambda c: c.tokens)
        _draw_panel(axes, row, cases)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    panels[0].set_ylim(0, 1.05 * max(1, *(axes.dataLim.y1 for axes in panels)))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    canvas.suptitle(f"{row.title} on {row.device}", x=0.005, ha="left", weight="bold")
    canvas.legend(
        legend.values(),
        legend,
        loc="outside lower center",
        ncols=len(legend),
        frameon=False,
        fontsize=8,
        columnspacing=1,
        handlelength=1.6,
    )


def _draw_panel(axes: Axes, row: Standings, cases: Sequence[Case]) -> None:
    def plot(times: Times, label: str, **look: object) -> None:
        shares = [row.floor(c) / times[c] if times.get(c) else float("nan") for c in cases]
        axes.plot(shares, label=label, **look)

    axes.axhline(1, color="black", linewidth=0.8, label="floor")
    plot(row.ours, OURS, color=_OUR_COLOUR, marker="o", markersize=4, linewidth=2, zorder=3)
    for rival in row.rivals:
        colour, marker = _LOOKS.get(rival.name, ("black", "*"))
        dashes = ":" if not rival.is_whole_layer else "--" if rival.is_stored else "-"
        plot(rival.times, rival.label, color=colour, marker=marker, markersize=5, lw=1, ls=dashes)
    lost = {c: row.ours[c] for c in cases if any(row.loses_to(rival, c) for rival in row.rivals)}
    ring = {"marker": "o", "markersize": 12, "fillstyle": "none", "linestyle": ""}
    plot(lost, "a peer's whole layer is faster", color=_LOSS_COLOUR, zorder=4, **ring)

    times = [f"{row.ours[case]:.0f}" if row.ours[case] else "failed" for case in cases]
    axes.set_xticks(range(len(cases)), [f"T={case.tokens}" for case in cases], fontsize=8)
    ours = axes.secondary_xaxis("bottom")
    ours.set_xticks(range(len(cases)), times, color=_OUR_COLOUR, fontsize=8)
    ours.tick_params(length=0, pad=18)
    axes.set_xlim(-0.4, len(cases) - 0.6)
    axes.set_title(cases[0].shape.name, fontsize=9)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _rows(paths: Sequence[Path]) -> list[Standings]:
    """Without those that only repeat earlier times, as one section does another's yardstick."""
    rows: list[Standings] = []
    for path in paths:
        if not (own := list(standings_of(Results.load(path)))):
            raise ValueError(f"{path} holds no case of {OURS}")
        rows += [new for new in own if not any(_repeats(new, old) for old in rows)]
    return rows


def _repeats(new: Standings, old: Standings) -> bool:
    return new.ours.items() <= old.ours.items()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, help="from compare, or moe-jax bench --json")
    parser.add_argument(
        "--out", type=path_argument, help="an .svg or .png file; without it, tables only"
    )
    args = parser.parse_args(argv)
    try:
        rows = _rows(args.files)
        if args.out:
            for row in rows:
                if not all(map(row.floor, row.ours)):
                    raise ValueError(f"there is no floor to draw {row.title} on {row.device} by")
            save(lambda: draw(rows), args.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{headline(rows)}\n\n{LEGEND}")
    for row in rows:
        print(f"\n### {row.title}\n\n{table(row)}")


if __name__ == "__main__":
    main()
