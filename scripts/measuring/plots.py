"""The plots. They have no background, and their grey reads on a light page and on a dark one."""

import math
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

import messages
import migrations
from markdown import duration, size
from results import Results

GREY = "#7d8590"
# Told apart by people with any common colour blindness.
BLUE, ORANGE, GREEN, PINK = "#1f8fdb", "#d55e00", "#009e73", "#cc79a7"
STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "the same figures give the same file",
} | dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "grid.color", "text.color", "xtick.color", "ytick.color"], GREY)


def headline(results: Results) -> Figure:
    figure = Figure(figsize=(8, 2.3))
    for axes, name in zip(figure.subplots(1, 3, sharey=True), ["default", "linux", "key"]):
        multifd = "multifd-tls" if migrations.GUESTS[name].key else "multifd"
        bars = {
            "QEMU tcp, in clear": ("tcp", ORANGE),
            "QEMU multifd": (multifd, ORANGE),
            "pageferry migrate": ("command", BLUE),
            "pageferry's engine": ("engine", BLUE),
            "Limit: bare TCP, in clear": ("bare-tcp", GREY),
        }
        times = [migrations.best(results[name], way) for way, _ in bars.values()]
        lengths = [0 if math.isnan(time) else time for time in times]
        drawn = axes.barh(list(bars), lengths, color=[colour for _, colour in bars.values()])
        axes.bar_label(drawn, [duration(time) for time in times], padding=3)
        axes.set(xticks=[], xlim=(0, 1.45 * max(lengths) or 1), ylim=(len(bars) - 0.5, -0.5))
        axes.set_title(migrations.title(results, name), loc="left", fontsize="medium")
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(length=0)
    figure.supxlabel("Time to migrate an idle guest; shorter is better", fontsize="medium")
    return figure


def guests(results: Results) -> Figure:
    figure = Figure(figsize=(8, 7.5))
    axes = figure.subplots()
    titles = [textwrap.fill(migrations.title(results, name), 50) for name in migrations.GUESTS]
    ways = migrations.OURS | {"bare-tcp": "Bare TCP"}
    for (way, label), colour, marker in zip(ways.items(), [ORANGE, PINK, BLUE, GREEN, GREY], "vso^|"):
        speeds = [math.log2(migrations.lead(results, name, way)) for name in migrations.GUESTS]
        axes.plot(speeds, titles, marker, color=colour, label=label.strip("`"), markersize=9 if marker == "|" else 5)
    axes.axvline(0, color=GREY)
    axes.locator_params(axis="x", integer=True)
    axes.xaxis.set_major_formatter(lambda power, _: f"{2**power:.3g}x")
    axes.set(xlabel="Speed relative to QEMU's best own way", ylim=(len(titles) - 0.5, -0.5))
    axes.grid()
    axes.legend(ncol=5, loc="lower right", bbox_to_anchor=(1, 1), handletextpad=0, columnspacing=1).set_in_layout(False)
    axes.set_title(" ", pad=16)
    return figure


def bandwidth(results: Results) -> Figure:
    figure, result, sizes = Figure(figsize=(8, 2.8)), results["rust-api"], messages.PLOTTED_SIZES
    axes = figure.subplots()
    for verb, colour, marker in zip(messages.VERBS, [BLUE, ORANGE, GREEN], "os^"):
        rates = [result[f"{verb} {message}"] / 2**30 for message in sizes]
        axes.plot(sizes, rates, marker=marker, color=colour, label=verb.title())
    for streams, line in [("1", ":"), (result.facts.get("lanes", "1"), "--")]:
        rates = [messages.tcp(result, streams, message) / 2**30 for message in sizes]
        axes.plot(sizes, rates, line, color=GREY, label=f"Bare TCP x{streams}")
    axes.set(xlim=(sizes[0] / 1.3, sizes[-1] * 1.3), xscale="log", ylabel="GiB/s through the Rust API", ylim=(0, None))
    axes.set_xticks(sizes, map(size, sizes))
    axes.minorticks_off()
    axes.grid(axis="y")
    axes.legend(loc="upper left")
    return figure


def draw(results: Results, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for plot in [headline, guests, bandwidth]:
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            plot(results).savefig(folder / f"{plot.__name__}.svg", transparent=True, metadata=metadata)
