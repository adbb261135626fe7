"""The machine under test: its description, its settings and the programs that run on it."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

Word = str | Path | int
CLONE_NEWNET = 0x4000_0000
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")


class Failure(Exception):
    """One case could not be measured."""


def describe() -> str:
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processor)
    name = model[1] if model else os.uname().machine
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = ".".join(re.findall(r"\d+", os.uname().release)[:2])
    kind = "a virtual machine" if "hypervisor" in processor else "a host"
    if "QEMU TCG" in name:
        kind, name = "a guest of QEMU's emulator, where only ratios count,", "emulated"
    return f"{kind} with {cores} cores ({name}), {memory:.0f} GiB and Linux {kernel}"


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """By a signal: a wait with a timeout of its own would poll, and blur short times."""

    def give_up(*_: object) -> None:
        raise Failure(f"not finished after {seconds} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


@contextlib.contextmanager
def started(*command: Word) -> Iterator["subprocess.Popen[str]"]:
    """A program that ends with the block, and its children with it."""
    pipe = subprocess.PIPE
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process: "subprocess.Popen[str]", check: bool = True) -> str:
    """Its standard output. Without `check`, any output counts as success."""
    output, errors = process.communicate()
    if process.returncode != 0 and (check or not output):
        raise Failure(f"{process.args!r} ended with {process.returncode}: {(errors or output).strip()}")
    return output


def run(*command: Word, check: bool = True) -> str:
    with started(*command) as process:
        return finish(process, check)


@contextlib.contextmanager
def server(port: int, *command: Word) -> Iterator[None]:
    """A program that listens on `port`, by TCP or on a kernel RDMA device, and ends after one client."""

    def listens() -> bool:
        by_tcp = f":{port:04X} 0+:0000 0A"
        if any(re.search(by_tcp, table.read_text()) for table in Path("/proc/net").glob("tcp*")):
            return True
        has_rdma = Path("/sys/class/infiniband").exists()
        return has_rdma and bool(re.search(f"LISTEN.*:{port}", run("rdma", "resource", "show", "cm_id")))

    with started(*command) as process:
        while not listens():
            if process.poll() is not None:
                raise Failure(f"{command} does not listen: {finish(process)}")
            time.sleep(0.02)
        yield
        finish(process)


def limit_rate(rate: str) -> None:
    """Of what goes from the sources of `bench migrate` to its destinations. Their answers do not queue."""
    for line in [
        "qdisc add dev lo root handle 1: htb",
        "class add dev lo parent 1: classid 1:1 htb rate 1tbit quantum 65536 burst 8m cburst 8m",
        f"qdisc add dev lo parent 1:1 tbf rate {rate} burst 2m latency 20ms",
        "filter add dev lo parent 1: protocol ip u32 match ip src 127.0.0.1/32 match ip dst 127.1.0.0/16 flowid 1:1",
    ]:
        run("tc", *line.split())


@contextlib.contextmanager
def network(rate: str = "", reno: bool = True, mtu: int = 1500) -> Iterator[None]:
    """A new network namespace. It has no name, so it ends with its last process."""
    libc = ctypes.CDLL(None, use_errno=True)
    congestion_control = "reno" if reno else CONGESTION_CONTROL.read_text()
    with open("/proc/self/ns/net") as home:
        if libc.unshare(CLONE_NEWNET) != 0:
            raise Failure(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            CONGESTION_CONTROL.write_text(congestion_control)
            run("ip", "link", "set", "lo", "up", "mtu", mtu)
            if rate:
                limit_rate(rate)
            yield
        finally:
            libc.setns(home.fileno(), CLONE_NEWNET)


@contextlib.contextmanager
def huge_pages(page_kib: int, count: int) -> Iterator[None]:
    """Adds to a pool, and takes back only what it added."""
    pool = Path(f"/sys/kernel/mm/hugepages/hugepages-{page_kib}kB/nr_hugepages")
    before = int(pool.read_text())
    added = None
    try:
        pool.write_text(str(before + count))
        if int(pool.read_text()) < before + count:
            Path("/proc/sys/vm/drop_caches").write_text("3")
            Path("/proc/sys/vm/compact_memory").write_text("1")
            pool.write_text(str(before + count))
        added = int(pool.read_text()) - before
        yield
    finally:
        pool.write_text(str(before if added is None else max(0, int(pool.read_text()) - added)))


@contextlib.contextmanager
def transparent_huge_pages(mode: str) -> Iterator[None]:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    before = re.findall(r"\[(\w+)\]", setting.read_text())[0]
    try:
        setting.write_text(mode)
        yield
    finally:
        setting.write_text(before)
