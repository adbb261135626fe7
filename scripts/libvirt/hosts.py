"""Two hosts, a and b, in namespaces of their own, on one link."""
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ["CACHE"])


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.1)


class Host:
    def __init__(self, name: str, folder: Path) -> None:
        (folder / name).mkdir()
        self.name, self.share = name, folder / "share"
        self.relay: subprocess.Popen[str] | None = None
        spaces = ["--mount", "--net", "--uts", "--pid", "--fork", "--kill-child"]
        self.keeper = subprocess.Popen(["unshare", *spaces, HERE / "boot", name, folder / name, CACHE / "libvirt-host"],
                                       stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def halt(self) -> None:
        self.keeper.communicate()
        if self.relay:
            self.relay.wait()

    def start(self, *words: str, **options: Any) -> subprocess.Popen[str]:
        space = f"/proc/{self.keeper.pid}/ns"
        enter = [f"--mount={space}/mnt", f"--net={space}/net", f"--uts={space}/uts", f"--pid={space}/pid_for_children"]
        environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LC_ALL": "C.UTF-8"}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen(["nsenter", *enter, *words], text=True, env=environment, **options)

    def run(self, *words: str, status: int = 0) -> str:
        process = self.start(*words)
        output, errors = process.communicate()
        assert process.returncode == status, f"{words} on {self.name} gave {process.returncode}:\n{output}{errors}"
        return output

    def shell(self, script: str) -> str:
        return self.run("sh", "-ec", script)

    def virsh(self, *words: str) -> str:
        return self.run("virsh", "--quiet", *words).strip()

    def running(self) -> list[str]:
        return sorted(self.virsh("list", "--name", "--state-running").splitlines())

    def blackout_ms(self, name: str) -> int:
        """That of the migration by which the guest came here."""
        figures = self.virsh("domjobinfo", "--completed", "--keep-completed", "--rawstats", name).split()
        return int(figures[figures.index("downtime:") + 1])

    def add(self, xml: str, name: str, persistent: bool = True) -> None:
        (self.share / "guest.xml").write_text(xml)
        if persistent:
            self.virsh("define", "/share/guest.xml")
        self.virsh(*(["start", name] if persistent else ["create", "/share/guest.xml"]))

    def clear(self) -> None:
        self.shell("for it in $(virsh list --uuid); do virsh destroy $it; done\n"
                   "for it in $(virsh list --uuid --all); do virsh undefine $it; done\n"
                   "rm -f /var/lib/libvirt/images/* /var/log/libvirt/qemu/* /run/refuse-memlock /run/link-is-down")
        self.limit_link(None)

    def limit_link(self, rate: str | None) -> None:
        kind = f"tbf rate {rate} burst 256k latency 20ms" if rate else "pfifo"
        self.shell(f"tc qdisc replace dev eth0 root {kind}")

    def set_up(self, *words: str) -> str:
        """Runs `pageferry setup`, and then the relay, as there is no systemd."""
        self.stop_relay()
        report = self.run("pageferry", "setup", *words)
        if "--undo" in words:
            self.shell("nft delete table inet pageferry || true")
            return report
        log = self.share / f"relay-{self.name}.log"
        with log.open("w") as file:
            self.relay = self.start("sh", "-c", "echo $$ >/run/relay.pid; exec pageferry relay",
                                    stdout=file, stderr=file)
        wait_until("the relay runs", lambda: log.read_text())
        assert "relaying ports" in log.read_text(), log.read_text()
        return report

    def stop_relay(self) -> None:
        if self.relay:
            self.shell("kill -KILL $(cat /run/relay.pid)")
            self.relay.wait()
        self.relay = None

    def evacuate(self, *words: str, status: int = 0) -> dict[str, Any]:
        """Moves guests to the other host, and gives their reports by name."""
        to = [] if "--to" in words else ["--to", "b" if self.name == "a" else "a"]
        report = json.loads(self.run("pageferry", "evacuate", "--json", *to, *words, status=status))
        return {guest["name"]: guest for guest in report["guests"]}


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        share = folder / "share"
        share.mkdir()
        share.chmod(0o1777)
        shutil.copy(os.environ["PAGEFERRY"], share / "pageferry")
        shutil.copy(HERE / "faulty_link.py", share)
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", share / "memlock.so", HERE / "memlock.c"], check=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", share / "ssh-key"], check=True)
        a, b = Host("a", folder), Host("b", folder)
        for host in (a, b):
            stack.callback(host.halt)
        for host in (a, b):
            assert host.keeper.stdout and host.keeper.stdout.readline(), f"the host {host.name} did not start"
        subprocess.run(["ip", "link", "add", "eth0", "netns", str(a.keeper.pid), "type", "veth",
                        "peer", "eth0", "netns", str(b.keeper.pid)], check=True)
        for number, host in enumerate((a, b), 1):
            host.shell(f"ip link add br0 address 02:00:00:00:00:0{number} type bridge\n"
                       "ip link set eth0 master br0 up; ip link set br0 up\n"
                       f"ip address add 10.9.0.{number}/24 dev br0")
        a.run("pageferry", "keygen", "/share/ferry.key")
        yield a, b
