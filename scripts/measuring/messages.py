"""Writes, Reads and Sends: by perftest through the C ABI, and through the Rust API."""

import json
import math
import re
from functools import partial

import host
from markdown import duration, size, table, throughput
from results import Result, Results, Setup, most

PORT = 18515
ATTEMPTS = 8
VERBS = ["write", "read", "send"]
SIZES = [64, 64 << 10, 1 << 20]
PLOTTED_SIZES = [64, 512, 4 << 10, 64 << 10, 1 << 20]
STREAMS = [1, 4]
ON_DEVICES = [("write", 64), ("write", 64 << 10), ("write", 1 << 20), ("read", 64 << 10), ("read", 1 << 20)]


def perftest(wrapper: list[str], address: str, line: str) -> float:
    """The fifth figure of the client's table: millions of messages a second, or typical microseconds."""
    command = [*wrapper, *line.split(), "-R", "-F", f"--port={PORT}"]
    for _ in range(ATTEMPTS):
        try:
            with host.server(PORT, *command):
                output = host.run(*command, address)
        except host.Failure as failure:
            # With -R the client connects twice, at times before its server listens again.
            if "RDMA_CM_EVENT_REJECTED" not in (output := str(failure)):
                raise
        row = re.search(r"#bytes.*\n(?:.*\n)*?\s*(\d+\s+\d+\s.*)", output)
        # It prints zero or infinity when it could not calibrate its clock.
        if row and 0 < (figure := float(row[1].split()[4])) < math.inf:
            return figure
    raise host.Failure(f"no figure in {output!r}")


def on_soft(setup: Setup, line: str, mtu: int) -> float:
    # Its server listens on every address, and this namespace has only loopback.
    with host.network(mtu=mtu):
        return perftest([setup.pageferry, "run", "--device=soft", "--insecure", "--"], "127.0.0.1", line)


def bandwidth(setup: Setup, verb: str, message: int, volume: int, device: str = "soft", mtu: int = 1500) -> float:
    # Not --duration, which often reports nothing for a short run.
    line = f"ib_{verb}_bw --size={message} --iters={volume // max(message, 8 << 10)} --noPeak"
    if device == "soft":
        return on_soft(setup, line, mtu) * 1e6 * message
    return perftest([], setup.devices[device], f"{line} --ib-dev={device}") * 1e6 * message


def round_trip(setup: Setup, verb: str) -> float:
    typical = on_soft(setup, f"ib_{verb}_lat --size=8 --iters=5000", 1500) / 1e6
    # perftest halves all but a Read.
    return typical if verb == "read" else 2 * typical


def iperf3(message: int, streams: int) -> float:
    with host.network(), host.server(PORT, "iperf3", "--server", "--one-off", "--port", PORT):
        line = f"iperf3 --client 127.0.0.1 --port {PORT} --json --time 1 --length {message} --parallel {streams}"
        report = json.loads(host.run(*line.split()))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8


def tcp_round_trip(setup: Setup) -> float:
    with host.network():
        rows = setup.bench("latency --device=soft --sizes=8 --operations=read --wait=poll --time=100ms --rounds=1")
    return float(next(row["median_seconds"] for row in rows["rows"] if row["way"] == "tcp"))


def c_abi(setup: Setup, result: Result) -> None:
    result.facts["iperf3"] = host.run("iperf3", "--version").split()[1]
    for message in SIZES[1:2] if setup.quick else SIZES:
        ways = {f"{verb} {message}": partial(bandwidth, setup, verb, message, 4 << 30) for verb in VERBS}
        ways |= {f"tcp x{count} {message}": partial(iperf3, message, count) for count in STREAMS}
        result.take_turns(setup.rounds(3), ways)
    ways = {f"{verb} poll": partial(round_trip, setup, verb) for verb in VERBS}
    result.take_turns(setup.rounds(3), ways | {"tcp x1 poll": partial(tcp_round_trip, setup)})


def rust_api(setup: Setup, result: Result) -> None:
    options = f"--device=soft --rounds={setup.rounds(3)} --time={20 if setup.quick else 200}ms"
    with host.network():
        streams = setup.bench(f"bandwidth {options} --sizes={','.join(map(str, PLOTTED_SIZES))}")
        trips = setup.bench(f"latency {options} --sizes=8")
    result.facts["lanes"] = str(streams["lanes"])
    for row in streams["rows"] + trips["rows"]:
        way = row.get("operation") or f"tcp x{row['streams']}"
        if "median_seconds" in row:
            result.add(f"{way} {row['wait']}", row["median_seconds"])
        else:
            delay = "" if row.get("nodelay", True) else " gathered"
            result.add(f"{way}{delay} {row['size_bytes']}", row["bytes_per_second"])


def beside_devices(setup: Setup, result: Result) -> None:
    result.facts["devices"] = " ".join(setup.devices)
    for verb, message in ON_DEVICES[:1] if setup.quick else ON_DEVICES:
        # With loopback's usual MTU, which is what a kernel device gets when it talks to itself.
        ways = {
            f"{device} {verb} {message}": partial(bandwidth, setup, verb, message, 256 << 20, device, mtu=65536)
            for device in [*setup.devices, "soft"]
        }
        result.take_turns(setup.rounds(3), ways)


def tcp(result: Result, streams: int | str, message: int) -> float:
    """With the better of its two settings."""
    return most(result[f"tcp x{streams}{delay} {message}"] for delay in ["", " gathered"])


def figures(result: Result, interface: str, peer: str, streams: int | str) -> str:
    rows = [
        [size(message), *(throughput(result[f"{verb} {message}"], message) for verb in VERBS)]
        + [throughput(tcp(result, count, message), message) for count in (1, streams)]
        for message in SIZES
    ]
    for wait, title in [("poll", "polling"), ("sleep", "sleeping")]:
        trips = (duration(result[f"{way} {wait}"]) for way in [*VERBS, "tcp x1"])
        rows.append([f"8 B round trip, {title}", *trips, ""])
    return table([interface, "Write", "Read", "Send", f"{peer}, 1 stream", f"{streams} streams"], rows)


def both_figures(results: Results) -> str:
    c, rust = results["perftest"], results["rust-api"]
    return "\n\n".join([
        figures(c, "perftest (C ABI)", f"iperf3 {c.facts.get('iperf3')}", STREAMS[-1]),
        figures(rust, "The Rust API", "Bare TCP", rust.facts.get("lanes", 1)),
    ])


def device_figures(results: Results) -> str:
    result = results["kernel-perftest"]
    devices = result.facts.get("devices", "").split()
    rows = (
        [f"`ib_{verb}_bw`, {size(message)}"]
        + [throughput(result[f"{device} {verb} {message}"], message) for device in [*devices, "soft"]]
        for verb, message in ON_DEVICES
    )
    return table(["perftest", *devices, "pageferry's soft device"], rows)
