"""What a case is given, what it finds, and the file that keeps that."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import host


@dataclass(frozen=True)
class Setup:
    pageferry: str
    engine_bench: str
    qemu: str
    # The kernel's RDMA devices, each with its IP address.
    devices: dict[str, str]
    # In memory, and removed at the end.
    scratch: Path
    # Kept from run to run.
    cache: Path
    quick: bool

    def rounds(self, count: int) -> int:
        return 1 if self.quick else count

    def bench(self, line: str, *more: host.Word) -> Any:
        """The report of `pageferry bench`, also if one of its ways failed."""
        return json.loads(host.run(self.pageferry, "bench", *line.split(), *more, "--json", check=False))


@dataclass
class Result:
    machine: str = ""
    # Versions of the peers, and the like.
    facts: dict[str, str] = field(default_factory=dict)
    # Seconds, bytes or bytes a second, round by round.
    samples: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    # The ways that ran out of time, which is a result and no failure.
    unfinished: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> float:
        """The median; NaN for what was not measured or came out as zero, so that one may divide by it."""
        return statistics.median(self.samples.get(name, [0])) or math.nan

    def add(self, name: str, *values: float) -> None:
        self.samples.setdefault(name, []).extend(float(f"{value:.4g}") for value in values)

    def take_turns(self, rounds: int, ways: Mapping[str, Callable[[], float]]) -> None:
        """So that a change in the machine's speed hits all ways alike."""
        for _ in range(rounds):
            for name, way in ways.items():
                self.add(name, way())


Case = Callable[[Setup, Result], None]


class Results(dict[str, Result]):
    def __missing__(self, _: str) -> Result:
        return Result()

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text()) if path.exists() else {}
        return cls({name: Result(**fields) for name, fields in stored.items()})

    def save(self, path: Path) -> None:
        text = json.dumps({name: asdict(self[name]) for name in sorted(self)}, indent=1)
        draft = path.with_suffix(".draft")
        draft.write_text(re.sub(r"\[[-+\d.e,\s]*\]", lambda row: "".join(row[0].split()), text) + "\n")
        draft.replace(path)


def least(values: Iterable[float]) -> float:
    return min((value for value in values if not math.isnan(value)), default=math.nan)


def most(values: Iterable[float]) -> float:
    return -least(-value for value in values)
