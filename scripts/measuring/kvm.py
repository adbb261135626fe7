"""The engine under a KVM guest: `cargo bench -p pageferry-migrate`."""

import re

import host
from markdown import duration, mebibytes, table
from results import Result, Results, Setup

SECONDS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
# How each line of the benchmark begins, its row, and the times that it gives.
LINES = {
    "2 GiB, 100 runs": ("2 GiB, 100 runs", ["blackout", "tail"]),
    "512 MiB": ("512 MiB", ["total", "blackout"]),
    "2048 MiB": ("2 GiB", ["total", "blackout"]),
    "8192 MiB": ("8 GiB", ["total", "blackout"]),
    "1 TiB": ("1 TiB with 1 GiB touched, to cold memory", ["total", "blackout"]),
}


def measure(setup: Setup, result: Result) -> None:
    if not setup.engine_bench:
        raise host.Failure("PAGEFERRY_BINARY is set, and PAGEFERRY_ENGINE_BENCH is not")
    with host.network():
        output = host.run(setup.engine_bench, *(["sparse"] if setup.quick else []))
    for start, (_, figures) in LINES.items():
        line = re.search(f"^{start}.*", output, re.MULTILINE)
        times = re.findall(r"([\d.]+)([nµm]?s)\b", line[0] if line else "")
        for figure, (number, unit) in zip(figures, times):
            result.add(f"{start}: {figure}", float(number) * SECONDS[unit])
    if peaks := re.findall(r"peaked at (\d+) MiB", output):
        result.add("memory", max(map(int, peaks)) << 20)
    if not result.samples:
        raise host.Failure(f"no figures in {output!r}")


def figures(results: Results) -> str:
    result = results["kvm"]
    rows = (
        [title, *(duration(result[f"{start}: {figure}"]) for figure in ["total", "blackout", "tail"])]
        for start, (title, _) in LINES.items()
    )
    grown = mebibytes(result["memory"])
    memory = grown and f"\n\nUp to 8 GiB, the process that held both ends grew by at most {grown}."
    return table(["Guest", "Total", "Blackout", "99th percentile"], rows) + memory
