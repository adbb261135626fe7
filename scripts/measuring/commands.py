"""`pageferry send` and `receive`, and the start of `pageferry run`."""

import random
import time
from functools import partial
from pathlib import Path

import host
from markdown import duration, ratio, table
from results import Result, Results, Setup, least

MIB = 1 << 20
PORT = 4444
# The length of each file, and the distance between its pieces of 1 MiB.
FILES = {
    "1 MiB, dense": (MIB, MIB),
    "1 GiB, dense": (1024 * MIB, MIB),
    "64 MiB, 4 MiB of it data": (64 * MIB, 16 * MIB),
    "16 GiB, 256 MiB of it data": (16384 * MIB, 64 * MIB),
}
PROGRAMS = ["`true`", "QEMU's `--version`"]


def timed(*command: host.Word) -> float:
    began = time.perf_counter()
    host.run(*command)
    return time.perf_counter() - began


def copy(source: Path, target: Path, receiver: list[host.Word], sender: list[host.Word], check: bool) -> float:
    """From the start of the sender until both ends have exited."""
    if receiver:
        with host.server(PORT, *receiver):
            began = time.perf_counter()
            host.run(*sender)
        took = time.perf_counter() - began
    else:
        took = timed(*sender)
    if check:
        host.run("cmp", source, target)
    target.unlink()
    return took


def files(setup: Setup, result: Result) -> None:
    source, folder = setup.scratch / "file", setup.scratch / "copies"
    target, address = folder / source.name, f"127.0.0.1:{PORT}"
    folder.mkdir(exist_ok=True)
    socat = ["socat", "-u", f"-b{MIB}"]
    listen = f"TCP-LISTEN:{PORT},bind=127.0.0.1,reuseaddr"
    ways: dict[str, tuple[list[host.Word], list[host.Word]]] = {
        "pageferry": (
            [setup.pageferry, "receive", target, "--listen", address],
            [setup.pageferry, "send", source, address],
        ),
        "tar": (
            ["socat", listen, f"EXEC:tar -xBb 2048 -C {folder},nofork"],
            ["socat", f"TCP:{address}", f"EXEC:tar -cSb 2048 -C {source.parent} {source.name},nofork"],
        ),
        "socat": ([*socat, listen, f"CREATE:{target}"], [*socat, f"OPEN:{source}", f"TCP:{address}"]),
        "cp": ([], ["cp", source, target]),
    }
    noise = random.randbytes(2 * MIB)
    with host.network():
        for name, (length, step) in FILES.items():
            length = min(length, 64 * MIB) if setup.quick else length
            with source.open("wb") as file:
                file.truncate(length)
                for offset in range(0, length, step):
                    file.seek(offset)
                    file.write(memoryview(noise)[random.randrange(MIB):][:MIB])
            turns = {
                f"{name}: {way}": partial(copy, source, target, *ends, check=way == "pageferry" and length < 2**31)
                for way, ends in ways.items()
                if way != "socat" or step == MIB
            }
            result.take_turns(setup.rounds(3 if length > 64 * MIB else 9), turns)
    source.unlink()


def start(setup: Setup, result: Result) -> None:
    wrapper = [setup.pageferry, "run", "--device=soft", "--"]
    for name, program in zip(PROGRAMS, [["true"], [setup.qemu, "--version"]]):
        ways = {f"{name}: direct": partial(timed, *program), f"{name}: run": partial(timed, *wrapper, *program)}
        result.take_turns(setup.rounds(25), ways)


def file_figures(results: Results) -> str:
    def row(name: str) -> list[str]:
        socat, tar, ours, local = (results["files"][f"{name}: {way}"] for way in ["socat", "tar", "pageferry", "cp"])
        speed = least([socat, tar]) / ours
        verdict = f"**{ratio(speed)}, a loss**" if speed < 1 else ratio(speed)
        return [name, duration(socat), duration(tar), duration(ours), verdict, duration(local)]

    return table(["File", "`socat`", "`tar --sparse`", "pageferry", "Speed", "Local `cp`"], map(row, FILES))


def start_figures(results: Results) -> str:
    rows = ([name, *(duration(results["start"][f"{name}: {way}"]) for way in ["direct", "run"])] for name in PROGRAMS)
    return table(["From start to exit", "Directly", "Under `pageferry run`"], rows)
