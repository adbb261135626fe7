"""Guests moved through two relays with a key, beside QEMU's own ways."""

from markdown import table
from migrations import Guest, total_and_blackout
from results import Results

PEERS = {way: f"`{way}`" for way in ["tcp", "tcp-tls", "multifd-tls", "multifd-zstd"]}
OURS = {"relay": "`relay`", "relay-multifd": "`relay-multifd`"}


def guest(title: str, options: str, peers: str, mib: int = 1024, rate: str = "", downtime_ms: int = 30) -> Guest:
    return Guest(
        title, options, mib=mib, rate=rate, downtime_ms=downtime_ms,
        backing="thp", rounds=3, channels="4", key=True, peers=peers, ours=" ".join(OURS), others="",
    )


GUESTS = {
    "relay-default": guest("1 GiB", "", "tcp tcp-tls multifd-tls"),
    "relay-500mbit": guest("500 Mbit/s, 128 MiB of programs", "--mix=0:1:0", "tcp-tls multifd-zstd", 128, "500mbit"),
    "relay-busy": guest("10 Gbit/s, 512 MiB, dirtying 200 MiB/s", "--dirty=200MiB/s", "tcp tcp-tls", 512, "10gbit"),
}


def figures(results: Results) -> str:
    ways = PEERS | OURS
    rows = ([GUESTS[name].title, *(total_and_blackout(results[name], way) for way in ways)] for name in GUESTS)
    return table(["Guest", *ways.values()], rows)
