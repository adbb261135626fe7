"""How long stock QEMU's monitors fall silent while it tears a pin-all migration down, on the kernel's devices."""

import contextlib
import itertools
import json
import os
import re
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import host
from markdown import duration, size, table
from results import Result, Results, Setup, most

TINY, MEDIUM, LARGE = 16 << 20, 1 << 30, 3 << 30
PORTS = itertools.count(4500)
# Between an answer and the next question: at the teardown, and later, when asking should not keep a core busy.
PAUSE_SECONDS, LATER_PAUSE_SECONDS = 0.002, 0.010
# QEMU tears down about 0.1 s after the switchover. The longest gap grows with the time watched, so that is fixed.
WATCH_SECONDS = 1.0


class Monitor:
    """The QMP socket of a QEMU."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.connection, self.pid = connection, pid
        self.unread = b""
        self.has_completed = False

    def fileno(self) -> int:
        return self.connection.fileno()

    def has_answered(self) -> bool:
        """Reads what has arrived, or waits for something."""
        if not (received := self.connection.recv(1 << 16)):
            raise host.Failure("QEMU has exited")
        *lines, self.unread = (self.unread + received).split(b"\n")
        for line in lines:
            if b'"error"' in line or b'"failed"' in line:
                raise host.Failure(f"QEMU says {line.decode()}")
            self.has_completed |= b'"completed"' in line
        return any(line.startswith(b'{"return"') for line in lines)

    def execute(self, command: str, **arguments: Any) -> None:
        self.connection.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        while not self.has_answered():
            pass

    def has_pinned_memory(self) -> bool:
        return not re.search(r"VmPin:\s+0 kB", Path(f"/proc/{self.pid}/status").read_text())


def longest_silence(monitors: Sequence[Monitor], pause: float, goes_on: Callable[[], bool]) -> float:
    """The longest time between two answers of one monitor, less the pause."""
    answered = dict.fromkeys(monitors, time.monotonic())
    due, longest = dict(answered), 0.0
    while answered:
        for monitor in [monitor for monitor, when in due.items() if when <= time.monotonic()]:
            monitor.connection.sendall(b'{"execute":"query-status"}')
            del due[monitor]
        timeout = max(0, min(due.values()) - time.monotonic()) if due else None
        for monitor in filter(Monitor.has_answered, select.select(list(answered), [], [], timeout)[0]):
            now = time.monotonic()
            longest = max(longest, now - answered.pop(monitor) - pause)
            if goes_on():
                answered[monitor], due[monitor] = now, now + pause
    return longest


@contextlib.contextmanager
def qemu(setup: Setup, wrapper: Sequence[str], ram: BinaryIO, *more: str) -> Iterator[Monitor]:
    """Its guest is paused, so that the emulator takes no processor. The sandbox is libvirt's."""
    path, length = setup.scratch / "monitor", os.fstat(ram.fileno()).st_size
    line = (
        f"-S -accel tcg,tb-size=8 -nodefaults -no-user-config -display none -m {length}B -machine memory-backend=ram "
        f"-object memory-backend-file,id=ram,size={length},share=on,mem-path=/proc/{os.getpid()}/fd/{ram.fileno()} "
        f"-sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny -qmp unix:{path}"
    )
    with socket.create_server(str(path), family=socket.AF_UNIX) as server:
        with host.started(*wrapper, setup.qemu, *line.split(), *more) as process:
            while not select.select([server], [], [], 0.1)[0] and process.poll() is None:
                pass
            path.unlink()
            if process.poll() is not None:
                raise host.Failure(f"QEMU did not start: {host.finish(process)}")
            with server.accept()[0] as connection:
                monitor = Monitor(connection, process.pid)
                monitor.execute("qmp_capabilities")
                wanted = [{"capability": name, "state": True} for name in ["events", "rdma-pin-all"]]
                monitor.execute("migrate-set-capabilities", capabilities=wanted)
                yield monitor


def migrate(source: Monitor, destination: Monitor, address: str) -> None:
    uri = f"rdma:{f'[{address}]' if ':' in address else address}:{next(PORTS)}"
    destination.execute("migrate-incoming", uri=uri)
    source.execute("migrate-set-parameters", **{"max-bandwidth": 1 << 40})
    source.execute("migrate", uri=uri)
    while not (source.has_completed or destination.has_completed):
        for monitor in select.select([source, destination], [], [])[0]:
            monitor.has_answered()


@dataclass(frozen=True)
class Guest:
    bytes: int
    is_huge: bool = False
    # Whether a process spins for each core.
    is_busy: bool = False
    # Whether its memory has never been touched.
    is_cold: bool = False

    def title(self) -> str:
        pages = "2 MiB" if self.is_huge else "4 KiB"
        return f"{size(self.bytes)} on {pages} pages{', cold' * self.is_cold}{', busy host' * self.is_busy}"

    def silences(self, setup: Setup, address: str, wrapper: Sequence[str], rams: Sequence[BinaryIO]) -> list[float]:
        """At the teardown, and from then until no page is pinned."""
        with contextlib.ExitStack() as stack:
            # They spin only once the copy is over, which they would merely slow down.
            spin = ["sh", "-c", "kill -STOP $$; while :; do :; done"]
            spinners = [stack.enter_context(host.started(*spin)) for _ in os.sched_getaffinity(0) if self.is_busy]
            source = stack.enter_context(qemu(setup, wrapper, rams[0]))
            destination = stack.enter_context(qemu(setup, wrapper, rams[1], "-incoming", "defer"))
            migrate(source, destination, address)
            for spinner in spinners:
                spinner.send_signal(signal.SIGCONT)
            both, end = [source, destination], time.monotonic() + WATCH_SECONDS
            teardown = longest_silence(both, PAUSE_SECONDS, lambda: time.monotonic() < end)
            later = longest_silence(both, LATER_PAUSE_SECONDS, lambda: any(map(Monitor.has_pinned_memory, both)))
        return [teardown, later]

    def __call__(self, setup: Setup, result: Result) -> None:
        result.facts["devices"] = " ".join(setup.devices)
        wrappers: dict[str, list[str]] = {"plain": [], "ours": [setup.pageferry, "run", "--device=nic", "--"]}
        length = min(self.bytes, 8 * TINY) if setup.quick else self.bytes
        flags = (os.MFD_HUGETLB | os.MFD_HUGE_2MB) if self.is_huge else 0
        with contextlib.ExitStack() as stack:
            if self.is_huge:
                stack.enter_context(host.huge_pages(2048, 2 * length >> 21))
            rams = [stack.enter_context(open(os.memfd_create("ram", flags), "rb")) for _ in range(2)]
            for ram in rams:
                os.ftruncate(ram.fileno(), length)
                if not self.is_cold:
                    os.posix_fallocate(ram.fileno(), 0, length)
            # Without pageferry the figure hardly varies, and a round is slow on a software device.
            turns = ["plain"] + ["ours"] * setup.rounds(3)
            for way, (device, address) in itertools.product(turns, setup.devices.items()):
                for ram in rams if self.is_cold else []:
                    os.ftruncate(ram.fileno(), 0)
                    os.ftruncate(ram.fileno(), length)
                teardown, later = self.silences(setup, address, wrappers[way], rams)
                result.add(f"{device} {way}", teardown)
                result.add(f"{device} {way} until unpinned", max(teardown, later))


GUESTS = {
    "teardown-tiny": Guest(TINY),
    "teardown-4k": Guest(MEDIUM),
    "teardown-2m": Guest(MEDIUM, is_huge=True),
    "teardown-large": Guest(LARGE),
    "teardown-busy-tiny": Guest(TINY, is_busy=True),
    "teardown-busy": Guest(MEDIUM, is_busy=True),
    "teardown-busy-cold": Guest(MEDIUM, is_busy=True, is_cold=True),
}


def figures(results: Results) -> str:
    devices = list(dict.fromkeys(word for name in GUESTS for word in results[name].facts.get("devices", "").split()))

    def cell(result: Result, way: str) -> str:
        rounds = result.samples.get(way, [])
        return duration(result[way]) + (f" ({duration(most(rounds))})" if rounds[1:] else "")

    def row(name: str) -> list[str]:
        ways = (f"{device} {way}" for device in devices for way in ["plain", "ours", "ours until unpinned"])
        return [GUESTS[name].title(), *(cell(results[name], way) for way in ways)]

    header = [title for device in devices for title in [f"{device}: plain", "pageferry", "until unpinned"]]
    return table(["Longest silence: median (worst)", *header], map(row, GUESTS))


def headline(results: Results) -> str:
    """Each guest on the device on which pageferry does worst."""

    def row(name: str) -> list[str]:
        result = results[name]
        device = max(result.facts.get("devices", "none").split(), key=lambda device: result[f"{device} ours"])
        return [GUESTS[name].title(), *(duration(result[f"{device} {way}"]) for way in ["plain", "ours"])]

    names = ["teardown-tiny", "teardown-4k", "teardown-large", "teardown-busy-tiny", "teardown-busy"]
    return table(["Longest silence at the teardown", "Stock QEMU", "Under pageferry"], map(row, names))
