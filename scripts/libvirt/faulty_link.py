"""usage: faulty_link.py lost|reset|silent

A link to the libvirt of the host b, for virsh's `ext` transport. It fails at the request that starts a guest there:
that request is lost; or it arrives, and then the link is reset or falls silent.
"""
import os
import subprocess
import sys
import threading
import time

FINISH = 306  # libvirt's number for the procedure virDomainMigrateFinish3Params

far = subprocess.Popen(["ssh", "b", "virt-ssh-helper", "qemu:///system"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
broken = threading.Event()


def pass_answers() -> None:
    assert far.stdout
    while (data := os.read(far.stdout.fileno(), 1 << 16)) and not broken.is_set():
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


threading.Thread(target=pass_answers, daemon=True).start()
assert far.stdin
while length := sys.stdin.buffer.read(4):
    message = length + sys.stdin.buffer.read(int.from_bytes(length, "big") - 4)
    if int.from_bytes(message[12:16], "big") == FINISH:
        broken.set()
        if sys.argv[1] == "lost":
            break
    far.stdin.write(message)
    far.stdin.flush()
    if broken.is_set() and sys.argv[1] == "reset":
        time.sleep(2)
        break
far.kill()
os._exit(0)
