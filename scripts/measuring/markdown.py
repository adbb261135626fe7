"""Figures to three digits, and tables of them. What was not measured is an empty cell."""

import math
from collections.abc import Iterable, Sequence


def scaled(value: float, step: int, units: Sequence[str]) -> str:
    if math.isnan(value):
        return ""
    power = 0
    while value >= 999.5 and power + 1 < len(units):
        value, power = value / step, power + 1
    decimals = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f}{units[power]}"


def duration(seconds: float) -> str:
    return scaled(seconds * 1e6, 1000, [" µs", " ms", " s"])


def size(count: float) -> str:
    """For sizes that were chosen, not measured."""
    power = min(int(math.log2(count)) // 10, 4)
    return f"{count / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def mebibytes(count: float) -> str:
    return scaled(count / 2**20, 1024, [" MiB", " GiB"])


def throughput(bytes_per_second: float, message: int) -> str:
    """Small messages are counted, not weighed."""
    if message < 1024:
        return scaled(bytes_per_second / message, 1000, ["/s", " k/s", " M/s"])
    return scaled(bytes_per_second / 2**20, 1024, [" MiB/s", " GiB/s"])


def ratio(value: float) -> str:
    return scaled(value, 1, ["x"])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *(row for row in rows if any(row[1:]))]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else "Not measured."
