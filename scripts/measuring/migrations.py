"""Guests moved by stock QEMU, by `pageferry migrate` and by the engine, beside QEMU's own ways."""

import contextlib
import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import host
from markdown import duration, ratio, table
from results import Result, Results, Setup

OURS = {"rdma": "Dynamic", "rdma-pin-all": "Pin-all", "command": "`pageferry migrate`", "engine": "Engine"}
LIMITS = {"bare-tcp": "Bare TCP", "memcpy": "memcpy"}
HUGE_PAGE_KIB = {"2m": 2 << 10, "1g": 1 << 20}
# Blackouts scatter by more than this from run to run.
TOLERANCE, TOLERANCE_SECONDS = 1.05, 0.0005


@dataclass(frozen=True)
class Guest:
    title: str
    options: str = ""
    mib: int = 1024
    backing: str = "2m"
    rounds: int = 5
    peers: str = "tcp multifd"
    ours: str = " ".join(OURS)
    # Measured too, but no peer.
    others: str = "bare-tcp memcpy"
    channels: str = "2,4"
    downtime_ms: int = 2
    timeout_s: int = 15
    at_once: int = 1
    rate: str = ""
    reno: bool = True
    key: bool = False
    linux: bool = False
    redis: bool = False

    def __call__(self, setup: Setup, result: Result) -> None:
        mib = 64 if setup.quick and not self.linux and not self.redis and self.backing != "1g" else self.mib
        more: list[host.Word] = ["--qemu", setup.qemu]
        more += ["--image", linux_image(setup)] if self.linux else [f"--size={mib}M"]
        if self.redis:
            more += ["--saved", redis_guest(setup, mib)]
        if self.key:
            more += ["--key", key_file(setup)]
        with contextlib.ExitStack() as stack:
            if page_kib := HUGE_PAGE_KIB.get(self.backing):
                stack.enter_context(host.huge_pages(page_kib, 2 * self.at_once * mib * 1024 // page_kib))
            stack.enter_context(host.network(self.rate, self.reno))
            result.facts["congestion control"] = host.CONGESTION_CONTROL.read_text().strip()
            report = setup.bench(
                f"migrate {self.options} --backing={self.backing} --at-once={self.at_once} --compare-once"
                f" --rounds={setup.rounds(self.rounds)} --channels={2 if setup.quick else self.channels}"
                f" --max-downtime={self.downtime_ms}ms --timeout={self.timeout_s}s"
                f" {self.peers} {self.ours} {self.others}",
                *more,
            )
        result.facts["QEMU"] = report["qemu"]
        for entry in report["ways"]:
            name = entry["way"] + (f" x{entry['channels']}" if entry["channels"] else "")
            if entry["unfinished"]:
                result.unfinished.append(name)
                continue
            if entry["error"] or entry["ram_identical"] is False:
                result.failures[name] = entry["error"] or "the RAM differs"
                continue
            result.add(f"{name}: total", *(total / 1e3 for total, _ in entry["laps_ms"]))
            result.add(f"{name}: processor", entry["cpu_ms"] / 1e3)
            if entry["way"] not in LIMITS:
                result.add(f"{name}: blackout", *(blackout / 1e3 for _, blackout in entry["laps_ms"]))


ZSTD = "tcp multifd multifd-zstd"
DIFFERENCES = "multifd-zstd xbzrle"
BUSY = "--dirty=200MiB/s"
GUESTS = {
    "default": Guest("2 GiB", mib=2048, rounds=7),
    "host-tcp": Guest("2 GiB, the host's congestion control", mib=2048, reno=False, others="bare-tcp", rounds=3),
    "key": Guest("2 GiB, encrypted", mib=2048, key=True, peers="multifd-tls", others="tcp bare-tcp", rounds=3),
    "64m": Guest("64 MiB", mib=64, rounds=9),
    "512m": Guest("512 MiB", mib=512),
    "6g": Guest("6 GiB", mib=6144, rounds=3),
    "eight": Guest("Eight of 256 MiB at once", mib=256, at_once=8, rounds=3),
    "linux": Guest("A Linux guest's memory", linux=True),
    "random": Guest("All random", "--mix=0:0:1"),
    "zeros": Guest("94% zeros", "--mix=30:1:1"),
    "4k": Guest("4 KiB pages", backing="4k", rounds=3),
    "thp": Guest("Transparent huge pages", backing="thp"),
    "1g": Guest("1 GiB pages", backing="1g"),
    "4k-cold": Guest("4 KiB pages, cold", "--cold", backing="4k", rounds=3),
    "thp-cold": Guest("Transparent huge pages, cold", "--cold", backing="thp", rounds=3),
    "2m-cold": Guest("2 MiB pages, cold", "--cold", rounds=3),
    "scattered": Guest("Dirtying 200 MiB/s in single pages", BUSY, others=""),
    "runs": Guest("Dirtying 200 MiB/s in long runs", f"{BUSY} --pattern=sequential", others=""),
    "10gbit": Guest("10 Gbit/s", rate="10gbit", peers=ZSTD, others="bare-tcp", rounds=3),
    "1gbit": Guest("1 Gbit/s, 256 MiB", mib=256, rate="1gbit", peers=ZSTD, others="bare-tcp", rounds=1),
    "1gbit-linux": Guest(
        "1 Gbit/s, a Linux guest's memory",
        linux=True, rate="1gbit", peers="multifd-zstd", others="bare-tcp", channels="2", rounds=1,
    ),
    "1gbit-busy": Guest(
        "1 Gbit/s, 128 MiB, dirtying 50 MiB/s, 30 ms limit", "--dirty=50MiB/s",
        mib=128, rate="1gbit", peers=f"{ZSTD} xbzrle", others="postcopy", channels="2", downtime_ms=30, rounds=3,
    ),
    "1gbit-busier": Guest(
        "1 Gbit/s, 256 MiB, dirtying 300 MiB/s within 128 MiB, 512 bytes a page, 30 ms limit",
        "--dirty=300MiB/s --working-set=128M --write-size=512B",
        mib=256, backing="thp", rate="1gbit", peers=DIFFERENCES, others="postcopy", channels="2", downtime_ms=30,
        rounds=1,
    ),
    "redis": Guest(
        "500 Mbit/s, a live guest with Redis, 100 ms limit",
        redis=True, mib=512, backing="thp", rate="500mbit", peers=DIFFERENCES, ours="rdma rdma-pin-all command",
        others="postcopy", channels="2", downtime_ms=100, timeout_s=30, rounds=1,
    ),
    "distant": Guest(
        "500 Mbit/s, 30 ms round trip, 128 MiB, 30 ms limit", "--link-rate=500Mbit --round-trip=30ms",
        mib=128, backing="thp", peers=ZSTD, others="", channels="2", downtime_ms=30, rounds=1,
    ),
}
HEADLINES = ["default", "host-tcp", "key", "linux", "scattered", "1gbit-linux", "1gbit-busier", "redis"]


def linux_image(setup: Setup) -> Path:
    image = setup.cache / "linux.ram"
    if not image.exists():
        host.run(Path(__file__).with_name("dump-linux"), setup.qemu, image)
    return image


def redis_guest(setup: Setup, mib: int) -> Path:
    """Saved anew for each QEMU, as another's default machine differs."""
    version = hashlib.sha256(host.run(setup.qemu, "--version").encode()).hexdigest()[:8]
    saved = setup.cache / f"redis-{mib}-{version}.saved"
    if not saved.exists():
        host.run(Path(__file__).with_name("save-redis"), setup.qemu, mib, saved)
    return saved


def key_file(setup: Setup) -> Path:
    key = setup.scratch / "key"
    if not key.exists():
        host.run(setup.pageferry, "keygen", key)
    return key


def winner(result: Result, ways: str, figure: str) -> tuple[float, str]:
    """The best figure of `ways` with any number of channels, and whose it is."""
    names = (name.partition(": ") for name in result.samples)
    runners = [who for who, _, what in names if what == figure and who.split()[0] in ways.split()]
    return min(((result[f"{who}: {figure}"], who) for who in runners), default=(math.nan, ""))


def best(result: Result, ways: str, figure: str = "total") -> float:
    return winner(result, ways, figure)[0]


def shown(result: Result, ways: str, figure: str) -> str:
    """The best figure of `ways`, or why there is none."""
    def among(names: Iterable[str]) -> bool:
        return any(name.split()[0] in ways.split() for name in names)

    excuse = "failed" if among(result.failures) else "unfinished" if among(result.unfinished) else ""
    return duration(best(result, ways, figure)) or excuse


def total_and_blackout(result: Result, way: str) -> str:
    blackout = duration(best(result, way, "blackout"))
    return shown(result, way, "total") + (blackout and f" ({blackout})")


def lead(results: Results, name: str, way: str) -> float:
    """How many times `way`'s total goes into that of the best peer."""
    return best(results[name], GUESTS[name].peers) / best(results[name], way)


def title(results: Results, name: str) -> str:
    guest, algorithm = GUESTS[name], results[name].facts.get("congestion control")
    return guest.title if guest.reno or not algorithm else f"{guest.title} ({algorithm})"


def figures(results: Results, figure: str) -> str:
    columns = OURS if figure == "blackout" else OURS | LIMITS

    def row(name: str) -> list[str]:
        result = results[name]
        _, who = winner(result, GUESTS[name].peers, figure)
        peer = shown(result, GUESTS[name].peers, figure) + (who and f" `{who}`")
        return [title(results, name), peer, *(shown(result, way, figure) for way in columns)]

    return table(["Guest", "QEMU's best", *columns.values()], map(row, GUESTS))


def headline(results: Results) -> str:
    def row(name: str) -> list[str]:
        cells = [
            shown(results[name], ways, figure)
            for figure in ["total", "blackout"]
            for ways in [GUESTS[name].peers, "command"]
        ]
        return [title(results, name), *cells[:2], ratio(lead(results, name, "command")), *cells[2:]]

    header = ["Guest", "Total: QEMU's best", "pageferry", "Speed", "Blackout: QEMU's best", "pageferry"]
    return table(header, map(row, HEADLINES))


def busy(results: Results) -> str:
    ways = {way: f"`{way}`" for way in [*DIFFERENCES.split(), "postcopy"]} | {"command": OURS["command"]}
    names = (name for name, guest in GUESTS.items() if "xbzrle" in guest.peers)
    rows = ([title(results, name), *(total_and_blackout(results[name], way) for way in ways)] for name in names)
    return table(["Guest", *ways.values()], rows)


def losses(results: Results) -> str:
    def loss(name: str, way: str, figure: str) -> str:
        ours, theirs = best(results[name], way, figure), best(results[name], GUESTS[name].peers, figure)
        lost = ours > max(theirs * TOLERANCE, theirs + TOLERANCE_SECONDS)
        return f"{figure} {ratio(ours / theirs)}" if lost else ""

    def cell(name: str, way: str) -> str:
        if math.isnan(best(results[name], way)):
            return shown(results[name], way, "total")
        return ", ".join(filter(None, [loss(name, way, "total"), loss(name, way, "blackout")]))

    rows = [[title(results, name), *(cell(name, way) for way in OURS)] for name in GUESTS]
    return table(["Guest", *OURS.values()], rows) if any(any(row[1:]) for row in rows) else "There is none."
