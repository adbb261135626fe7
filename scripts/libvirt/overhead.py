"""usage: overhead.py [ROUNDS]

Moves one small guest through the relay by `virsh migrate` and by `pageferry evacuate` in turn, both over ssh, and gives
the medians. Run by scripts/test-libvirt.
"""
import sys
import time
from statistics import median

from guests import small
from hosts import two_hosts

COMMANDS = ["virsh migrate --live --persistent --undefinesource web qemu+ssh://{}/system",
            "pageferry evacuate web --to qemu+ssh://{}/system"]


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 7
    runs: dict[str, list[tuple[float, int]]] = {command: [] for command in COMMANDS}
    with two_hosts() as (a, b):
        for host in (a, b):
            host.set_up("relay", "--key", "/share/ferry.key")
        a.add(small("web"), "web")
        for command in COMMANDS * rounds:
            for here, there in ((a, b), (b, a)):
                start = time.monotonic()
                here.run(*command.format(there.name).split())
                runs[command].append(((time.monotonic() - start) * 1e3, there.blackout_ms("web")))
    for command, figures in runs.items():
        total, blackout = map(median, zip(*figures))
        print(f"{' '.join(command.split()[:2])}: {total:.0f} ms, with a blackout of {blackout:.0f} ms")


main()
