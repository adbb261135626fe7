"""Measures pageferry beside its peers, and rewrites the figures in docs/performance.md and README.md.

A full run needs root or sudo, 16 GiB of free memory and an otherwise idle host. Each case is saved
as it ends, and the others keep their stored results. PAGEFERRY_QEMU names the QEMU. PAGEFERRY_BINARY
names a pageferry to measure; then nothing is installed or built.
"""

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import commands
import host
import hotspots
import kvm
import messages
import migrations
import plots
import registration
import relay
import teardown
from results import Case, Result, Results, Setup

PAGES = [Path("README.md"), Path("docs/performance.md")]
FOLDER = Path("docs/performance")
RESULTS = FOLDER / "results.json"
CACHE = Path("target/measure")
SECTIONS: dict[str, Mapping[str, Case]] = {
    "migrations": migrations.GUESTS,
    "relay": relay.GUESTS,
    "profile": {"profile": hotspots.measure},
    "engine": {"kvm": kvm.measure},
    "commands": {"files": commands.files, "start": commands.start},
    "programs": {"perftest": messages.c_abi, "rust-api": messages.rust_api, "soft-registration": registration.on_soft},
    "kernel": {"kernel-perftest": messages.beside_devices, "kernel-registration": registration.on_devices},
    "teardown": teardown.GUESTS,
}
ON_DEVICES = ["kernel", "teardown"]
CASES = {name: case for section in SECTIONS.values() for name, case in section.items()}
SECONDS_PER_CASE = 300
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def arguments() -> argparse.Namespace:
    names = "\n".join(f"  {section}: {' '.join(cases)}" for section, cases in SECTIONS.items())
    parser = argparse.ArgumentParser(
        "scripts/measure", description=__doc__, epilog=f"sections and their cases:\n{names}",
        formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="sections or cases [default: those that need --device, or all others]")
    add("--device", action="append", default=[], help="an RDMA device of the kernel; may be repeated")
    add("--address", action="append", default=[], metavar="IP", help="the address of each --device")
    add("--render", action="store_true", help="measure nothing, and rewrite the pages from the stored results")
    add("--quick", action="store_true", help=f"try each case once and small, and write to {CACHE}/quick")
    add("--output", type=Path, metavar="FOLDER", help="write results and pages there, not into the checkout")
    args = parser.parse_args()
    if len(args.device) != len(args.address):
        parser.error("give one --address for each --device")
    if unknown := set(args.names) - {*SECTIONS, *CASES}:
        parser.error(f"no section or case is called {', '.join(sorted(unknown))}; there are:\n{names}")
    chosen = args.names or [name for name in SECTIONS if (name in ON_DEVICES) == bool(args.device)]
    args.cases = list(dict.fromkeys(case for name in chosen for case in SECTIONS.get(name, [name])))
    if not args.device and any(SECTIONS[name].keys() & args.cases for name in ON_DEVICES):
        parser.error("the kernel and teardown sections need --device and --address")
    args.output = args.output or (CACHE / "quick" if args.quick else Path())
    return args


def stop(number: int, _: object) -> None:
    """Unwinds, which restores the host. A second signal must not cut that short."""
    for each in SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def measure(args: argparse.Namespace, results: Results) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="pageferry-", dir="/dev/shm") as scratch:
        os.environ["TMPDIR"] = scratch
        setup = Setup(
            pageferry=os.environ["PAGEFERRY_BINARY"],
            engine_bench=os.environ["PAGEFERRY_ENGINE_BENCH"],
            qemu=os.path.abspath(shutil.which(os.environ["PAGEFERRY_QEMU"]) or os.environ["PAGEFERRY_QEMU"]),
            devices=dict(zip(args.device, args.address)),
            scratch=Path(scratch),
            cache=CACHE.absolute(),
            quick=args.quick,
        )
        # 1 GiB pages are easiest to get before the other cases have fragmented memory.
        for name in sorted(args.cases, key="1g".__ne__):
            print(f"{name:20}", end=" ", flush=True)
            result, began = Result(host.describe()), time.monotonic()
            try:
                with host.time_limit(SECONDS_PER_CASE):
                    CASES[name](setup, result)
            except (host.Failure, OSError, LookupError, ValueError) as error:
                result.failures["the rest"] = str(error)
            print(f"{time.monotonic() - began:4.0f} s", *(f"\n  {who}: {why}" for who, why in result.failures.items()))
            results[name] = result
            results.save(args.output / RESULTS)


def machines(results: Results, names: Iterable[str]) -> str:
    measured = [results[name] for name in names if name in results]
    hosts = " and on ".join(sorted({result.machine for result in measured}))
    qemus = " and ".join(sorted({result.facts["QEMU"] for result in measured if "QEMU" in result.facts}))
    return f"Measured on {hosts}{qemus and ', with QEMU '}{qemus}." if hosts else ""


def failures(results: Results) -> str:
    failed = [f"`{name}` ({', '.join(results[name].failures)})" for name in CASES if results[name].failures]
    return f"\n\nThese cases failed, for reasons that the results file gives: {'; '.join(failed)}." if failed else ""


def render(results: Results, output: Path) -> None:
    kernel = SECTIONS["kernel"]
    blocks = {
        "machine": machines(results, CASES.keys() - kernel.keys() - teardown.GUESTS.keys()),
        "kernel-machine": machines(results, kernel),
        "headline": migrations.headline(results),
        **{figure: migrations.figures(results, figure) for figure in ["total", "blackout", "processor"]},
        "busy": migrations.busy(results),
        "losses": migrations.losses(results) + failures(results),
        "relay": relay.figures(results),
        "profile": hotspots.figures(results),
        "kvm": kvm.figures(results),
        "files": commands.file_figures(results),
        "start": commands.start_figures(results),
        "messages": messages.both_figures(results),
        "soft-registration": registration.soft_figures(results),
        "kernel-perftest": messages.device_figures(results),
        "kernel-registration": registration.device_figures(results),
        "teardown-machine": machines(results, teardown.GUESTS),
        "teardown": teardown.figures(results),
        "teardown-headline": teardown.headline(results),
    }
    marked = re.compile(r"(<!-- measured: (\S+) -->).*?(<!-- end -->)", re.DOTALL)
    for page in PAGES:
        text = marked.sub(lambda found: f"{found[1]}\n\n{blocks[found[2]]}\n\n{found[3]}", page.read_text())
        (output / page).write_text(text)
    plots.draw(results, output / FOLDER)


def main() -> int:
    args = arguments()
    for number in SIGNALS:
        signal.signal(number, stop)
    (args.output / FOLDER).mkdir(parents=True, exist_ok=True)
    results = Results.load(args.output / RESULTS)
    try:
        if not args.render:
            measure(args, results)
        render(results, args.output)
    finally:
        if user := os.environ.get("SUDO_UID"):
            written = [CACHE, *(args.output / path for path in [FOLDER, *PAGES])]
            host.run("chown", "-R", f"{user}:{os.environ['SUDO_GID']}", *filter(Path.exists, written))
    print("Wrote", *(args.output / page for page in PAGES))
    return 0 if args.render or not any(results[name].failures for name in args.cases) else 1


sys.exit(main())
