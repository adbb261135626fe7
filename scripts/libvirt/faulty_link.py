"""usage: faulty_link.py lost|reset|down|silent|ended

A link to the libvirt of the host b, for virsh's `ext` transport. It fails at the request that starts a guest there:
that request is lost; or its answer is, and the link is reset, is reset and stays down, or falls silent; or it is reset
after the guest has been shut off there.
"""
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, NoReturn

FINISH = 306  # libvirt's number for the procedure virDomainMigrateFinish3Params
DOWN = Path("/run/link-is-down")
fault = sys.argv[1]

if DOWN.exists():
    sys.exit("the link is down")
far = subprocess.Popen(["ssh", "b", "virt-ssh-helper", "qemu:///system"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
assert far.stdin and far.stdout


def reset() -> NoReturn:
    far.kill()
    os._exit(0)


def pass_on(source: IO[bytes], sink: IO[bytes], fails: bool) -> None:
    while length := source.read(4):
        message = length + source.read(int.from_bytes(length, "big") - 4)
        if fails and int.from_bytes(message[12:16], "big") == FINISH:
            if fault == "silent":
                return
            if fault == "down":
                DOWN.touch()
            if fault == "ended":
                subprocess.run(["ssh", "-n", "b", "virsh destroy web"], stdout=subprocess.DEVNULL, check=True)
            break
        sink.write(message)
        sink.flush()
    reset()


threading.Thread(target=pass_on, args=(far.stdout, sys.stdout.buffer, fault != "lost"), daemon=True).start()
pass_on(sys.stdin.buffer, far.stdin, fault == "lost")
