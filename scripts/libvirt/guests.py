"""Definitions of guests: small ones that idle in their firmware, and Debian's Linux."""
import lzma
import shutil
import subprocess
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

from hosts import CACHE, HERE, Host, wait_until

QEMU = "/usr/bin/qemu-system-x86_64"
MODULES = ["virtio_blk", "failover", "net_failover", "virtio_net"]

# It fills its page cache from its disk. Then it keeps writing to that, and serves a count and checksums by HTTP.
INIT = """#!/busybox sh
/busybox mkdir -p /bin /dev /proc /disk /www/cgi-bin && /busybox --install -s /bin
mount -t devtmpfs dev /dev && mount -t proc proc /proc
for module in %s; do insmod /$module.ko; done
until mount -t ext4 /dev/vda /disk; do sleep 1; done
find /disk -type f -exec cat {} + >/dev/null
printf '#!/bin/sh\\necho; echo 3 >/proc/sys/vm/drop_caches; cat /disk/files/$QUERY_STRING | md5sum' >/www/cgi-bin/sum
chmod +x /www/cgi-bin/sum
ip address add $address/24 dev eth0 && ip link set eth0 up && httpd -h /www
while :; do count=$((count + 1)); echo $count >/www/count; echo $count >>/disk/counts; sync; sleep 1; done
""" % " ".join(MODULES)


def small(name: str, devices: str = "", top: str = "", boot: str = "", mib: int = 64) -> str:
    return f"""<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
      <name>{escape(name)}</name><memory unit='MiB'>{mib}</memory>{top}
      <os><type arch='x86_64' machine='pc'>hvm</type>{boot}</os>
      <devices><emulator>{QEMU}</emulator><controller type='usb' model='none'/><memballoon model='none'/>
      {devices}</devices></domain>"""


def with_arguments(name: str, *words: str) -> str:
    """A small guest whose QEMU also gets these."""
    arguments = "".join(f"<qemu:arg value='{word}'/>" for word in words)
    return small(name, top=f"<qemu:commandline>{arguments}</qemu:commandline>")


def disk(path: str, target: str = "vda", more: str = "") -> str:
    return f"<disk type='file'><source file='{path}'/><target dev='{target}' bus='virtio'/>{more}</disk>"


def busy(name: str, share: Path) -> str:
    """A small guest that keeps rewriting 8 MiB with noise."""
    link = ["-m32", "-nostdlib", "-static", "-Wl,-N,-Ttext=0x100000,--build-id=none,--no-warn-rwx-segments"]
    subprocess.run(["gcc", *link, "-o", share / "busy", HERE / "busy.s"], check=True)
    return small(name, boot="<kernel>/share/busy</kernel>")


def prepare_linux(share: Path, folders: list[str], disk_mib: int) -> None:
    """Writes a kernel, an initramfs, and a disk with copies of this machine's `folders`."""
    shutil.copy(next(CACHE.glob("linux-guest/boot/vmlinuz-*")), share / "kernel")
    shutil.copy(CACHE / "linux-guest/bin/busybox", share)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        shutil.copy(share / "busybox", root)
        for name in MODULES:
            for module in CACHE.glob(f"linux-guest/usr/lib/modules/**/{name}.ko.xz"):
                (root / f"{name}.ko").write_bytes(lzma.decompress(module.read_bytes()))
        (root / "init").write_text(INIT)
        (root / "init").chmod(0o755)
        with (share / "initrd").open("wb") as file:
            subprocess.run("find . | cpio --quiet -oH newc", shell=True, cwd=root, stdout=file, check=True)
        (root / "disk/files").mkdir(parents=True)
        subprocess.run(["cp", "-r", *folders, root / "disk/files"], check=True)
        (share / "linux.img").unlink(missing_ok=True)
        subprocess.run(["mke2fs", "-qt", "ext4", "-d", root / "disk", share / "linux.img", f"{disk_mib}M"],
                       stdout=subprocess.DEVNULL, check=True)


def linux(name: str, address: str, its_disk: str, mib: int) -> str:
    boot = ("<kernel>/share/kernel</kernel><initrd>/share/initrd</initrd>"
            f"<cmdline>quiet mitigations=off no_timer_check address={address}</cmdline>")
    network = "<interface type='bridge'><source bridge='br0'/><model type='virtio'/><rom enabled='no'/></interface>"
    return small(name, its_disk + network, "<features><acpi/></features>", boot, mib)


def ask(host: Host, address: str, path: str) -> str:
    """Waits for the answer of the Linux guest at `address`."""
    answers = [""]

    def has_answered() -> str:
        answers[0] = host.shell(f"timeout 60 /share/busybox wget -qO- 'http://{address}/{path}' || sleep 0.5").strip()
        return answers[0]

    wait_until(f"{address} answers", has_answered)
    return answers[0]
