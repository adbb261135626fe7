"""Where the processor time of the default guest's migration goes, by perf."""

import json
import re
from collections import Counter

import host
from markdown import duration, table
from migrations import key_file
from results import Result, Results, Setup

PERIOD_NS = 100_000
CASES = ["In clear", "Encrypted"]
QEMU = "QEMU's threads, with their calls to us"
# The first that matches a sample's "symbol (file)" has it.
PARTS = {
    "The kernel's copies to and from the sockets": r"^(_copy_(from|to)_iter|rep_movs|copy_user|__arch_copy)",
    "The rest of the kernel, mostly TCP": r"kernel\.kallsyms",
    "Looking for zeros, at both ends": r"pageferry_memory::scan",
    "AES-GCM": r"aes|gcm",
    "Copies and allocations in the C library": r"libc\.so",
    "The rest of the device's threads": r"",
}


def measure(setup: Setup, result: Result) -> None:
    data, rounds, mib = setup.scratch / "perf.data", setup.rounds(3), 64 if setup.quick else 2048
    record = f"perf record --quiet --event cpu-clock --count {PERIOD_NS} --output".split()
    bench = f"bench migrate --size={mib}M --backing=2m --rounds={rounds} --compare-once --json rdma-pin-all".split()
    keys: list[list[str]] = [[], [f"--key={key_file(setup)}"]]
    with host.huge_pages(2 << 10, mib), host.network():
        for case, key in zip(CASES, keys):
            report = json.loads(host.run(*record, data, setup.pageferry, *bench, "--qemu", setup.qemu, *key))
            samples = host.run("perf", "script", "--input", data, "--fields", "comm,ip,sym,dso")
            places = re.findall(r"^\s*pageferry-\d+\s+[0-9a-f]+ (.*)", samples, re.MULTILINE)
            counts = Counter(next(part for part, ours in PARTS.items() if re.search(ours, place)) for place in places)
            seconds = {part: count * PERIOD_NS / 1e9 / rounds for part, count in counts.items()}
            seconds[QEMU] = report["ways"][0]["cpu_ms"] / 1e3 - sum(seconds.values())
            for part, time in seconds.items():
                result.add(f"{case}: {part}", time)


def figures(results: Results) -> str:
    rows = ([part, *(duration(results["profile"][f"{case}: {part}"]) for case in CASES)] for part in [*PARTS, QEMU])
    return table(["Processor time of both ends", *CASES], rows)
