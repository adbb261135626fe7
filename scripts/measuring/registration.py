"""`pageferry bench reg`: on the soft device, and on the kernel's devices beside plain `ibv_reg_mr`."""

import re
from typing import Any

import host
from markdown import duration, ratio, size, table
from results import Result, Results, Setup, most

PAGE, MEDIUM, LARGE = 4 << 10, 96 << 20, 768 << 20
SOFT_SIZES = [PAGE, 64 << 20, 2 << 30]
ROWS = {
    f"warm {LARGE} release": "Release 768 MiB after a disconnect",
    f"warm {MEDIUM} release": "Release 96 MiB after a disconnect",
    f"warm {LARGE} unpin": "Until the 768 MiB are given back",
    f"cold {LARGE} register": "Register 768 MiB, never touched",
    f"warm {LARGE} register": "Register 768 MiB, faulted in",
    f"cold {PAGE} register": "Register 4 KiB, never touched",
    f"warm {PAGE} register": "Register 4 KiB, faulted in",
    f"allocated {PAGE} register": "Allocate and register 4 KiB",
    f"allocated {LARGE} register": "Allocate and register 768 MiB",
    f"always allocated {LARGE} register": "The same, with transparent huge pages `always`",
}


def note(result: Result, device: str, report: Any, prefix: str = "") -> None:
    for row in report["rows"]:
        way = "plain" if row["way"] == "ibv_reg_mr" else "ours"
        name = f"{device} {way} {prefix}{row['memory'].split()[-1]} {row['size_bytes']}"
        if "error" in row:
            result.failures[name] = row["error"]
            continue
        for figure in ["register", "release", "unpin"]:
            result.add(f"{name} {figure}", row[f"{figure}_seconds"])


def on_soft(setup: Setup, result: Result) -> None:
    sizes = ",".join(map(str, SOFT_SIZES[:2] if setup.quick else SOFT_SIZES))
    line = f"reg --device=soft --registration=auto --pages=plain --sizes={sizes} --rounds={setup.rounds(3)}"
    note(result, "soft", setup.bench(line))


def on_devices(setup: Setup, result: Result) -> None:
    result.facts["devices"] = " ".join(setup.devices)
    large = MEDIUM if setup.quick else LARGE
    for device, address in setup.devices.items():
        line = f"reg --device={device} --registration=auto"
        connected = f"{line} --address={address} --rounds={setup.rounds(3)}"
        with host.transparent_huge_pages("madvise"):
            note(result, device, setup.bench(f"{line} --pages=plain --sizes={PAGE} --rounds={setup.rounds(9)}"))
            note(result, device, setup.bench(f"{connected} --pages=plain --sizes={MEDIUM},{large}"))
        with host.transparent_huge_pages("always"):
            note(result, device, setup.bench(f"{connected} --pages=thp --sizes={large}"), "always ")


def slowest_on_soft(results: Results, pattern: str) -> float:
    result = results["soft-registration"]
    return most(result[name] for name in result.samples if re.search(f" (cold|warm) {pattern}$", name))


def soft_figures(results: Results) -> str:
    rows = (
        [verb.title(), *(duration(slowest_on_soft(results, f"{length} {verb}")) for length in SOFT_SIZES)]
        for verb in ["register", "release"]
    )
    return table(["On the soft device", *map(size, SOFT_SIZES)], rows)


def device_figures(results: Results) -> str:
    result = results["kernel-registration"]
    devices = result.facts.get("devices", "").split()

    def cells(device: str, row: str) -> list[str]:
        plain, ours = result[f"{device} plain {row}"], result[f"{device} ours {row}"]
        return [duration(plain), duration(ours), ratio(plain / ours)]

    header = [title for device in devices for title in [f"{device}: plain", "pageferry", "Speed"]]
    rows = ([title, *(cell for device in devices for cell in cells(device, row))] for row, title in ROWS.items())
    return table(["4 KiB pages", *header], rows)
