"""`pageferry evacuate` and `setup libvirt` against real libvirt daemons. Run by scripts/test-libvirt."""
import hashlib
import json
import os
import subprocess
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from guests import QEMU, ask, busy, disk, linux, prepare_linux, small, with_arguments
from hosts import Host, two_hosts, wait_until

WRAPPER = f"<emulator>/usr/local/lib/pageferry/wrap{QEMU}<"
OUR_LIMIT = f"<hard_limit unit='KiB'>{1 << 40}<"
KEY = ["--key", "/share/ferry.key"]
IMAGES = "/var/lib/libvirt/images"
AWKWARD = "-it's \"$(reboot)\"; & <é> #1"
SECRET = os.urandom(16 << 20)

slow = unittest.skipIf(os.environ["QUICK"], "slow; scripts/test-libvirt runs it")


def add_with_secret(name: str) -> None:
    a.run("cp", "/share/secret", "/tmp/secret")
    b.run("truncate", f"--size={len(SECRET)}", "/tmp/secret")
    loader = "loader,file=/tmp/secret,addr=0x1000000,force-raw=on"
    a.add(with_arguments(name, "-device", loader, "-trace", "runstate_set"), name)


def link_by(script: str) -> list[str]:
    """The option by which `script` leads to the destination's libvirt."""
    (a.share / "link").write_text(f"#!/bin/sh\n{script}\n")
    (a.share / "link").chmod(0o755)
    return ["--to", "qemu+ext:///system?command=/share/link"]


def start_evacuation(*words: str, prefix: str = "") -> subprocess.Popen[str]:
    script = f'echo $$ >/run/evacuate.pid; exec {prefix} pageferry evacuate --json --progress json "$@"'
    to = [] if "--to" in words else ["--to", "b"]
    return a.start("setsid", "--wait", "sh", "-c", script, "sh", *to, *words)


def begin_copy(*words: str, prefix: str = "") -> subprocess.Popen[str]:
    """Returns in the middle of a copy from a to b, which lasts until a's link is no longer limited."""
    a.limit_link("4mbit")
    process = start_evacuation(*words, prefix=prefix)
    assert process.stderr
    while not json.loads(process.stderr.readline())["transferred_bytes"]:
        pass
    return process


def signal_evacuation(name: str) -> None:
    a.run("bash", "-c", f"kill -{name} -- -$(cat /run/evacuate.pid)")


def outcomes_of(process: subprocess.Popen[str]) -> tuple[list[str], int]:
    return [guest["outcome"] for guest in json.loads(process.communicate()[0])["guests"]], process.returncode


class Case(unittest.TestCase):
    def tearDown(self) -> None:
        for host in (a, b):
            host.clear()

    def set_up_anew(self, host: Host, *words: str) -> str:
        """Until the end of the test."""
        self.addCleanup(lambda: host.set_up("libvirt", *KEY))
        self.addCleanup(host.set_up, "libvirt", "--undo")
        report = host.set_up("libvirt", "--undo")
        return host.set_up(*words) if words else report

    def assert_defined(self, host: Host, name: str, wrapped: bool, limited: bool) -> None:
        for flag in ("--security-info", "--inactive"):
            xml = host.virsh("dumpxml", name, flag)
            self.assertEqual((WRAPPER in xml, OUR_LIMIT in xml), (wrapped, limited), xml)

    def assert_has_secret(self, host: Host, name: str) -> None:
        host.virsh("qemu-monitor-command", "--hmp", name, f'pmemsave 0x1000000 {len(SECRET)} "/share/memory"')
        self.assertTrue((a.share / "memory").read_bytes() == SECRET)

    @contextmanager
    def link_shows_secret(self, expected: bool) -> Iterator[None]:
        path = a.share / "capture"
        with path.open("wb") as file:
            dumpcap = a.start("sh", "-c", "echo $$ >/run/dumpcap.pid; exec dumpcap -qi eth0 -B 64 -w -", stdout=file)

        def catch_up(mark: str) -> None:
            send = f"echo {mark} >/dev/udp/10.9.0.2/9"
            wait_until("the capture has caught up", lambda: a.run("bash", "-c", send) == ""
                       and mark.encode() in path.read_bytes())

        catch_up("first-mark")
        try:
            yield
            catch_up("last-mark")
        finally:
            a.shell("kill $(cat /run/dumpcap.pid)")
            dumpcap.communicate()
        capture = path.read_bytes()
        self.assertEqual(any(SECRET[at:at + 32] in capture for at in range(0, len(SECRET), 1 << 20)), expected)


class Adoption(Case):
    def test_a_running_guest_is_adopted_and_then_goes_direct_and_encrypted(self) -> None:
        add_with_secret("web")
        a.virsh("autostart", "web")
        with self.link_shows_secret(False):
            for here, there, way in ((a, b, "relay"), (b, a, "direct")):
                web = here.evacuate()["web"]
                self.assertEqual((web["way"], web["encrypted"], web["notes"]), (way, True, []))
                self.assertGreater(web["transferred_bytes"], len(SECRET))
                self.assertIsNotNone(web["downtime_ms"])
                self.assertEqual((here.virsh("list", "--all"), there.running()), ("", ["web"]))
                self.assert_defined(there, "web", wrapped=True, limited=True)
        self.assert_has_secret(a, "web")
        self.assertEqual(a.virsh("list", "--name", "--autostart"), "web")

    def test_a_host_without_the_wrapper_gets_the_guest_without_it(self) -> None:
        a.add(small("web"), "web")
        a.evacuate()
        self.set_up_anew(a, "relay", *KEY)
        self.assertEqual(b.evacuate()["web"]["way"], "relay")
        self.assert_defined(a, "web", wrapped=False, limited=False)
        a.evacuate()
        self.assert_defined(b, "web", wrapped=True, limited=True)

    def test_guests_leave_after_an_undo_in_clear_text_only_if_told(self) -> None:
        add_with_secret("web")
        a.evacuate()
        self.set_up_anew(a)
        self.assertIn("pageferry", b.evacuate(status=1)["web"]["reason"])
        b.evacuate("--insecure", status=1)
        self.assertIn("pageferry evacuate", self.set_up_anew(b))
        self.assertIn("--insecure", b.evacuate(status=1)["web"]["reason"])
        with self.link_shows_secret(True):
            self.assertEqual(b.evacuate("--insecure")["web"]["way"], "tcp")
        self.assert_defined(a, "web", wrapped=False, limited=False)

    @slow
    def test_a_host_that_switches_only_some_guests_adopts_none(self) -> None:
        b.add(small("chosen"), "chosen")
        self.set_up_anew(b, "libvirt", "--guest", "chosen", *KEY)
        a.add(small("web"), "web")
        self.assertEqual(a.evacuate()["web"]["notes"], [])
        self.assert_defined(b, "web", wrapped=False, limited=False)

    @slow
    def test_the_limit_is_left_out_where_libvirt_cannot_apply_it(self) -> None:
        a.add(small("web"), "web")
        b.run("touch", "/run/refuse-memlock")
        self.assertIn("locked memory", a.evacuate()["web"]["notes"][0])
        self.assert_defined(b, "web", wrapped=True, limited=False)
        b.evacuate()
        self.assertEqual(a.running(), ["web"])

    def test_a_guest_boots_and_moves_without_qemus_key_file(self) -> None:
        a.run("mv", "/etc/pageferry/libvirt.key", "/root")
        self.addCleanup(a.run, "mv", "/root/libvirt.key", "/etc/pageferry")
        xml = small("web", top="<memtune><hard_limit unit='GiB'>3</hard_limit></memtune>")
        a.add(xml.replace(f"<emulator>{QEMU}<", WRAPPER), "web")
        web = a.evacuate()["web"]
        self.assertEqual((web["way"], web["encrypted"]), ("relay", True))
        self.assertIn("direct way failed", web["notes"][0])
        self.assertIn(f"<hard_limit unit='KiB'>{3 << 20}<", b.virsh("dumpxml", "web"))

    @slow
    def test_virtio_mem_stays_unwrapped(self) -> None:
        top = ("<maxMemory slots='1' unit='MiB'>1024</maxMemory>"
               "<cpu><numa><cell id='0' cpus='0' memory='64' unit='MiB'/></numa></cpu>")
        device = ("<memory model='virtio-mem'><target><size unit='MiB'>128</size><node>0</node>"
                  "<block unit='MiB'>2</block><requested>0</requested></target></memory>")
        a.add(small("elastic", device, top), "elastic")
        a.evacuate()
        self.assert_defined(b, "elastic", wrapped=False, limited=False)

    @slow
    def test_an_upgrade_names_the_guests_with_the_old_library(self) -> None:
        # The wrapper of an earlier build has preloaded a library of another name.
        a.shell("cp /usr/local/lib/pageferry/libpageferry-soft-*.so /tmp/libpageferry-soft-0.so\n"
                f"printf '#!/bin/sh\\nLD_PRELOAD=/tmp/libpageferry-soft-0.so exec {QEMU} \"$@\"' "
                f">/usr/local/lib/pageferry/wrap{QEMU}")
        a.add(small("old").replace(f"<emulator>{QEMU}<", WRAPPER), "old")
        a.set_up("libvirt")
        a.add(small("new").replace(f"<emulator>{QEMU}<", WRAPPER), "new")
        advice = a.set_up("libvirt")
        self.assertRegex(advice, "old library.*\n.*/system old\n")
        a.shell(next(line for line in advice.splitlines() if "memtune --domain new" in line).replace("--live", ""))
        self.assertIn(OUR_LIMIT, a.virsh("dumpxml", "--inactive", "new"))


class Evacuation(Case):
    def test_all_guests_move_as_they_are_past_one_that_fails(self) -> None:
        a.run("truncate", "--size=1M", f"{IMAGES}/local")
        a.add(small("anchored", disk(f"{IMAGES}/local")), "anchored")
        a.add(small(AWKWARD), AWKWARD, persistent=False)
        for name in ("paused", "off"):
            a.add(small(name), name)
        a.virsh("suspend", "paused")
        a.virsh("destroy", "off")

        plan = a.evacuate("--dry-run")
        self.assertEqual((plan[AWKWARD]["way"], plan[AWKWARD]["outcome"]), ("relay", None))
        self.assertGreater(plan[AWKWARD]["total_ms"], 0)
        self.assertEqual(b.virsh("list", "--all"), "")

        done = a.evacuate("--at-once", "3", status=1)
        outcomes = {name: guest["outcome"] for name, guest in done.items()}
        self.assertEqual(outcomes, {"anchored": "stayed", AWKWARD: "moved", "paused": "moved"})
        self.assertIn("--copy-storage", done["anchored"]["reason"])
        self.assertEqual((a.running(), b.running()), (["anchored"], [AWKWARD]))
        self.assertEqual(b.virsh("domstate", "paused"), "paused")
        self.assertEqual(b.virsh("list", "--name", "--transient"), AWKWARD)
        self.assertEqual(a.evacuate("--", AWKWARD)[AWKWARD]["outcome"], "moved")
        a.run("pageferry", "evacuate", "--to", "b", "nobody", status=2)
        a.run("pageferry", "evacuate", "--to", "a", status=2)
        self.assertRegex(a.shell("pageferry evacuate --to b:1 2>&1 || true"), "Connection refused(: Conn.*peer)?\n$")

    def test_ctrl_c_leaves_the_guests_running_and_a_second_run_finishes(self) -> None:
        for name in ("one", "two"):
            add_with_secret(name)
        process = begin_copy("--at-once", "1", "--max-downtime", "50ms")
        signal_evacuation("INT")
        self.assertEqual(outcomes_of(process), (["stayed"] * 2, 130))
        self.assertEqual((a.running(), b.virsh("list", "--all")), (["one", "two"], ""))
        self.assertEqual(a.virsh("migrate-getmaxdowntime", "one"), "300")
        a.limit_link(None)
        a.evacuate()
        self.assert_has_secret(b, "one")

    def test_ctrl_c_ends_the_wait_for_a_mute_destination(self) -> None:
        a.add(small("web"), "web")
        link = link_by("mkdir /share/surveyed && exec ssh b virt-ssh-helper qemu:///system\n"
                       "touch /share/called; exec sleep 600")
        process = start_evacuation(*link)
        wait_until("the migration calls", (a.share / "called").exists)
        signal_evacuation("INT")
        self.assertEqual((outcomes_of(process), a.running()), ((["stayed"], 130), ["web"]))

    def test_under_nohup_one_login_empties_the_host_of_a_late_guest_too(self) -> None:
        add_with_secret("early")
        b.run("truncate", "--size=0", "/var/log/sshd.log")
        process = begin_copy(prefix="nohup")
        signal_evacuation("HUP")
        a.add(small("late"), "late")
        a.limit_link(None)
        self.assertEqual(outcomes_of(process), (["moved"] * 2, 0))
        self.assertEqual(b.run("grep", "-c", "Accepted publickey", "/var/log/sshd.log"), "1\n")

    def test_a_guest_stays_when_the_login_is_lost_in_its_copy(self) -> None:
        add_with_secret("web")
        process = begin_copy()
        a.shell("ssh -S /tmp/pageferry-*/login -O exit b")
        self.assertEqual(outcomes_of(process), (["stayed"], 1))
        wait_until("b has cleaned up", lambda: not b.virsh("list", "--all"))
        self.assertEqual(a.running(), ["web"])

    def test_local_disks_are_copied_encrypted_but_not_over_another_guests(self) -> None:
        a.run("cp", "/share/secret", f"{IMAGES}/data")
        a.add(small("db", disk(f"{IMAGES}/data") + disk("/share/memlock.so", "vdb", "<readonly/>")), "db")
        self.assertIn("pool-create-as", a.evacuate("--copy-storage", status=1)["db"]["reason"])
        b.virsh("pool-create-as", "images", "dir", "--target", IMAGES)
        self.addCleanup(b.virsh, "pool-destroy", "images")
        (a.share / "other.xml").write_text(small("other", disk(f"{IMAGES}/data")))
        b.virsh("define", "/share/other.xml")
        self.assertIn("guest other", a.evacuate("--copy-storage", status=1)["db"]["reason"])
        b.virsh("undefine", "other")
        with self.link_shows_secret(False):
            self.assertEqual(a.evacuate("--copy-storage")["db"]["copied_disks"], ["vda"])
            a.run("dd", "if=/dev/zero", f"of={IMAGES}/data", "bs=1M", "count=16")
            self.assertEqual(b.evacuate("--copy-storage")["db"]["way"], "direct")
        a.run("cmp", "/share/secret", f"{IMAGES}/data")

    def test_a_host_with_a_key_sends_nothing_without_its_relay(self) -> None:
        a.add(small("web"), "web")
        for own in ("localhost", "a"):
            self.assertIn("own address", a.evacuate("--address", own, status=1)["web"]["reason"])
        a.stop_relay()
        self.addCleanup(a.set_up, "libvirt")
        a.run("nft", "flush", "ruleset")
        self.assertIn("no relay runs", a.evacuate("--insecure", status=1)["web"]["reason"])
        b.shell("ssh -f -L /run/a.sock:/run/libvirt/libvirt-sock a sleep 60 >/dev/null 2>&1")
        from_afar = b.evacuate("--connect", "qemu:///system?socket=/run/a.sock", "--to", "qemu:///system",
                               status=1)
        self.assertIn("cannot be checked from here", from_afar["web"]["reason"])
        b.run("pageferry", "evacuate", "--connect", "a", "--to", "qemu:///system", "--insecure", status=2)

    def test_only_the_relays_ports_are_used_and_a_taken_one_is_passed_over(self) -> None:
        for host in (a, b):
            self.set_up_anew(host, "relay", "--ports", "20000-20001", *KEY)
        b.run("/usr/sbin/sshd", "-f", "/dev/null", "-h", "/root/.ssh/id_ed25519", "-p", "20000")
        for name in ("one", "two"):
            add_with_secret(name)
        with self.link_shows_secret(False):
            a.evacuate("--at-once", "1")

    def test_a_guest_stays_when_a_relay_dies_in_its_copy(self) -> None:
        add_with_secret("web")
        process = begin_copy()
        b.stop_relay()
        self.addCleanup(b.set_up, "libvirt")
        self.assertEqual((outcomes_of(process), a.running(), b.running()), ((["stayed"], 1), ["web"], []))

    @slow
    def test_a_busy_guest_is_throttled_until_it_moves(self) -> None:
        a.add(busy("busy", a.share), "busy")
        last_word = ["qemu-monitor-command", "--hmp", "busy", f"xp /1wx {(24 << 20) - 4}"]
        for here, there, way in ((a, b, "relay"), (b, a, "direct")):
            word = here.virsh(*last_word)
            wait_until("it writes", lambda: here.virsh(*last_word) != word)
            here.limit_link("80mbit")
            guest = here.evacuate()["busy"]
            print({name: guest[name] for name in ("way", "throttle_percent", "total_ms", "downtime_ms")})
            self.assertEqual((guest["way"], there.running()), (way, ["busy"]))
            self.assertGreater(guest["throttle_percent"], 0)

    @slow
    def test_a_firewall_before_the_direct_way_is_met_only_once(self) -> None:
        for name in ("one", "two"):
            b.add(small(name), name)
        b.evacuate()
        b.run("nft", "add table inet wall; add chain inet wall in { type filter hook input priority 0; };"
              "add rule inet wall in iif br0 tcp dport 49152-49215 drop")
        self.addCleanup(b.run, "nft", "delete table inet wall")
        done = a.evacuate("--at-once", "1").values()
        self.assertEqual([(guest["way"], len(guest["notes"])) for guest in done], [("relay", 1), ("relay", 0)])


class Handover(Case):
    """The link to the destination's libvirt fails at the request that starts the guest there."""

    def setUp(self) -> None:
        add_with_secret("web")

    def link(self, fault: str) -> list[str]:
        return link_by(f"exec python3 /share/faulty_link.py {fault}")

    def assert_only_b_has_resumed_it(self) -> None:
        starts = a.run("grep", "-c", "runstate_set.* new_state [0-9]* (running)", "/var/log/libvirt/qemu/web.log")
        self.assertEqual((starts, a.running(), b.running()), ("1\n", [], ["web"]))

    def test_a_lost_request_leaves_the_guest_on_the_source(self) -> None:
        a.evacuate(*self.link("lost"), status=1)
        self.assertEqual((a.running(), b.virsh("list", "--all")), (["web"], ""))

    def test_after_a_reset_the_move_is_finished(self) -> None:
        a.evacuate(*self.link("reset"))
        self.assert_only_b_has_resumed_it()
        self.assertEqual(a.virsh("list", "--all"), "")
        self.assert_has_secret(b, "web")

    def test_the_source_is_not_resumed_after_the_guest_has_run_and_ended(self) -> None:
        self.assertIn("do not resume", a.evacuate(*self.link("ended"), status=3)["web"]["notes"][0])
        self.assertEqual(a.virsh("domstate", "--reason", "web"), "paused (migrating)")
        self.assertEqual(a.virsh("migrate-getmaxdowntime", "web"), "300")

    def test_the_move_is_finished_when_the_command_has_been_killed(self) -> None:
        process = begin_copy(*self.link("reset"))
        signal_evacuation("KILL")
        process.communicate()
        a.limit_link(None)
        wait_until("a is empty", lambda: not a.virsh("list", "--all"))
        self.assert_only_b_has_resumed_it()
        self.assertEqual(a.evacuate("web")["web"]["outcome"], "moved")

    def test_while_the_link_is_down_the_source_stays_paused(self) -> None:
        a.evacuate(*self.link("down"), status=3)
        a.evacuate(status=3)
        self.assert_only_b_has_resumed_it()
        self.assertEqual(a.virsh("domstate", "--reason", "web"), "paused (migrating)")

    @slow
    def test_after_silence_the_move_is_finished(self) -> None:
        a.evacuate(*self.link("silent"))
        self.assert_only_b_has_resumed_it()


@slow
class Linux(Case):
    def test_a_guest_keeps_its_disk_and_its_network_there_and_back(self) -> None:
        address = "10.9.0.10"
        prepare_linux(a.share, ["/usr/sbin"], 128)
        a.run("cp", "/share/linux.img", f"{IMAGES}/web.img")
        b.run("truncate", "--size=128M", f"{IMAGES}/web.img")
        a.add(linux("web", address, disk(f"{IMAGES}/web.img"), 256), "web")
        count = int(ask(a, address, "count"))
        digest = hashlib.md5(Path("/usr/sbin/sshd").read_bytes()).hexdigest()
        for here, way in ((a, "relay"), (b, "direct")):
            self.assertEqual(here.evacuate("--copy-storage")["web"]["way"], way)
            self.assertIn(digest, ask(here, address, "cgi-bin/sum?sbin/sshd"))
            wait_until("it counts on", lambda: int(ask(here, address, "count")) > count)
            count = int(ask(here, address, "count"))
            here.run("dd", "if=/dev/zero", f"of={IMAGES}/web.img", "bs=1M", "count=128")


with two_hosts() as (a, b):
    (a.share / "secret").write_bytes(SECRET)
    a.set_up("libvirt", *KEY)
    b.set_up("libvirt", *KEY)
    unittest.main()
