"""The project's goals, held against the measurements. A goal for several cases counts its worst."""

import math
from collections.abc import Callable, Iterator

import messages
import registration
from markdown import duration, mebibytes, ratio, table
from migrations import GUESTS, best, lead, least_lead
from results import Results, least, most

Row = list[str]
PIN_ALL = "rdma-pin-all"


def judge(goal: str, bound: str, measured: float, miss: float, show: Callable[[float], str]) -> Row:
    verdict = "not measured" if math.isnan(miss) else "met" if miss <= 0 else f"**missed** by {math.ceil(miss * 100)}%"
    return [goal, bound, show(measured), verdict]


def at_least(target: float, goal: str, measured: float) -> Row:
    return judge(goal, f"≥ {target:g}x", measured, 1 - measured / target, ratio)


def at_most(target: float, goal: str, measured: float, show: Callable[[float], str] = ratio) -> Row:
    bound = f"{target:g}x" if show is ratio else show(target)
    return judge(goal, f"≤ {bound}", measured, measured / target - 1, show)


def under_qemu(results: Results) -> Iterator[Row]:
    def speed(name: str, way: str, over: str) -> float:
        return lead(results, name, way, over=over)

    def worst(way: str, figure: str) -> float:
        return 1 / least_lead(results, GUESTS, way, figure)

    yield at_least(2, "Pin-all's speed to `multifd`, 2 GiB", speed("default", PIN_ALL, "multifd"))
    yield at_least(2, "The same with the host's congestion control", speed("host-tcp", PIN_ALL, "multifd"))
    yield at_least(2, "Pin-all's speed to `tcp`", speed("default", PIN_ALL, "tcp"))
    processor = 1 / lead(results, "default", PIN_ALL, "processor", over="multifd")
    yield at_most(1, "Pin-all's processor time to `multifd`", processor)
    yield at_least(1.2, "Dynamic registration's speed to `tcp`", speed("default", "rdma", "tcp"))
    yield at_most(1.3, "Dynamic registration's time to pin-all", speed("default", PIN_ALL, "rdma"))
    yield at_least(4, "Encrypted: speed to `multifd-tls`", speed("key", PIN_ALL, "multifd-tls"))
    yield at_least(1, "Encrypted: speed to `tcp` in clear", speed("key", PIN_ALL, "tcp"))
    yield at_most(1, "`pageferry migrate`: total to QEMU's best, any guest", worst("command", "total"))
    yield at_most(1, "Its blackout to QEMU's best, any guest", worst("command", "blackout"))
    blackout, limit = best(results["1gbit-busy"], PIN_ALL, "blackout"), GUESTS["1gbit-busy"].downtime_ms / 1e3
    yield at_most(1.5, "Blackout to its limit, busy at 1 Gbit/s", blackout / limit)
    added = most(best(results[name], PIN_ALL, "memory") - best(results[name], "tcp", "memory") for name in GUESTS)
    yield at_most(32 << 20, "Memory added to QEMU, any guest on hugetlb pages", added, mebibytes)


def of_the_engine(results: Results) -> Iterator[Row]:
    yield at_most(1.15, "The engine's time to bare TCP, 2 GiB", lead(results, "default", "bare-tcp", over="engine"))
    busy = 1 / least_lead(results, ["scattered", "runs"], "engine", "blackout")
    yield at_most(0.5, "Its blackout to QEMU's best, busy", busy)
    kvm = results["kvm"]
    yield at_most(0.005, "KVM: median blackout", kvm["2 GiB, 100 runs: blackout"], duration)
    yield at_most(0.015, "KVM: 99th percentile", kvm["2 GiB, 100 runs: tail"], duration)
    yield at_most(16, "KVM: time for 8 GiB to 512 MiB", kvm["8192 MiB: total"] / kvm["512 MiB: total"])
    growth = max(kvm["8192 MiB: blackout"] - kvm["512 MiB: blackout"], 0)
    yield at_most(0.002, "KVM: blackout added meanwhile", growth, duration)


def of_programs(results: Results) -> Iterator[Row]:
    c, large = results["perftest"], messages.SIZES[1:]
    for verb, streams in [("write", messages.STREAMS[-1]), ("read", 1)]:
        share = least(c[f"{verb} {message}"] / messages.tcp(c, streams, message) for message in large)
        yield at_least(0.9, f"`ib_{verb}_bw` to iperf3, from 64 KiB", share)
    slowest = most(c[f"{verb} poll"] for verb in messages.VERBS)
    yield at_most(1.3, "perftest's round trip to TCP's", slowest / c["tcp x1 poll"])
    kernel = results["kernel-perftest"]
    for device in kernel.facts.get("devices", "").split():
        rows = (f"{verb} {message}" for verb, message in messages.ON_DEVICES)
        speed = least(kernel[f"soft {row}"] / kernel[f"{device} {row}"] for row in rows)
        yield at_least(2, f"perftest's speed to {device}", speed)


def of_registration(results: Results) -> Iterator[Row]:
    def speed(*rows: str) -> float:
        return least(speed for row in rows for speed in registration.leads(results, row))

    page, large = registration.PAGE, registration.LARGE
    slowest = registration.slowest_on_soft(results, r"\d+ (register|release)")
    yield at_most(100e-6, "Registering or releasing on the soft device", slowest, duration)
    yield at_least(50, "Releasing 768 MiB: speed to the plain call", speed(f"warm {large} release"))
    yield at_least(1.5, "Registering 768 MiB, never touched: speed", speed(f"cold {large} register"))
    yield at_least(4, "Allocating and registering 768 MiB: speed", speed(f"allocated {large} register"))
    yield at_most(1.1, "Registering 4 KiB: time", 1 / speed(f"cold {page} register", f"warm {page} register"))


def figures(results: Results) -> str:
    rows = (row for goals in [under_qemu, of_the_engine, of_programs, of_registration] for row in goals(results))
    return table(["Goal", "Target", "Measured", ""], rows)
