"""usage: race.py [ROUNDS]

Times four Linux guests at 500 Mbit/s: a loop of `virsh migrate --live --tls` between hosts without pageferry, and then
`pageferry evacuate` with a key, once through the relay and once by the direct way. Run by scripts/test-libvirt.
"""
import sys
import sysconfig
import time

from guests import ask, disk, linux, prepare_linux
from hosts import Host, two_hosts

GUESTS = {f"linux{number}": f"10.9.0.1{number}" for number in range(4)}

CERTIFICATES = """cd /share
new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
$new -subj /CN=ca -keyout ca-key.pem -out ca-cert.pem -addext keyUsage=keyCertSign
for role in server client; do
    $new -subj /CN=$role -CA ca-cert.pem -CAkey ca-key.pem -keyout $role-key.pem -out $role-cert.pem \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:a,DNS:b
done
"""


def loop(here: Host, there: Host) -> str:
    for name in GUESTS:
        here.virsh("migrate", "--live", "--tls", "--persistent", "--undefinesource", name,
                   f"qemu+ssh://{there.name}/system")
    return "virsh --tls"


def evacuate(here: Host, there: Host) -> str:
    guests = here.evacuate().values()
    assert all(guest["encrypted"] for guest in guests)
    return "evacuate, " + " and ".join({guest["way"] for guest in guests})


def sent_bytes(host: Host) -> int:
    return int(host.run("cat", "/sys/class/net/eth0/statistics/tx_bytes"))


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 1
    with two_hosts() as (here, there):
        prepare_linux(here.share, ["/usr/lib/gcc", sysconfig.get_path("stdlib"), "/usr/sbin"], 512)
        here.shell(CERTIFICATES)
        for host in (here, there):
            host.shell("install -Dm 644 -t /etc/pki/qemu /share/*.pem")
            host.virsh("domcapabilities")
            host.limit_link("500mbit")
        for name, address in GUESTS.items():
            here.add(linux(name, address, disk("/share/linux.img", more="<readonly/>"), 512), name)
        for address in GUESTS.values():
            ask(here, address, "count")
        for index, way in enumerate([loop] * rounds + [evacuate] * (rounds + 1)):
            for host in (here, there) if index == rounds else ():
                host.set_up("libvirt", "--key", "/share/ferry.key")
            before, start = sent_bytes(here), time.monotonic()
            label = way(here, there)
            seconds, mib = time.monotonic() - start, (sent_bytes(here) - before) >> 20
            pauses = [str(there.blackout_ms(name)) for name in GUESTS]
            print(f"{label}: {seconds:.1f} s, {mib} MiB on the link, blackouts of {', '.join(pauses)} ms", flush=True)
            for address in GUESTS.values():
                ask(there, address, "count")
            here, there = there, here


main()
