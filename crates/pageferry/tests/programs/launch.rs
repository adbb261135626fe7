//! What `pageferry run` does before the program starts.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::fs::XattrFlags;

use crate::support::{Running, free_port, installed, run, scratch};

fn finish(arguments: &str) -> (Option<i32>, String) {
    Running::start(&mut run(arguments)).finish()
}

#[test]
fn it_becomes_the_program_and_exits_as_that_does() {
    let (status, output) = finish("sh -c 'echo $PPID \"$1\"; exit 7' sh --insecure");
    assert_eq!((status, output), (Some(7), format!("{} --insecure\n", std::process::id())));
}

#[test]
fn settings_travel_in_the_environment_beside_an_existing_preload() {
    let mut command = run("--stall-timeout 1.5s --lanes 3 -- env");
    command.env("LD_PRELOAD", "libm.so.6").env("PAGEFERRY_INSECURE", "1");
    let output = Running::start(&mut command).succeed();
    for expected in [
        "LD_PRELOAD=libm.so.6:/",
        "PAGEFERRY_DEVICE=soft\n",
        "PAGEFERRY_INSECURE=0\n",
        "PAGEFERRY_STALL_TIMEOUT=1s 500ms\n",
        "PAGEFERRY_LANES=3\n",
    ] {
        assert!(output.contains(expected), "{expected} is not in {output}");
    }
}

#[test]
fn bad_settings_are_named() {
    assert_eq!(finish("--lanes 17 -- true").0, Some(2));
    assert_eq!(finish("--stall-timeout 0s -- true").0, Some(2));
    if installed(&["ibv_devices"]) {
        let (status, output) = finish("env PAGEFERRY_CRC=maybe ibv_devices");
        assert_eq!(status, Some(1));
        assert!(output.contains("pageferry: PAGEFERRY_CRC is \"maybe\"; use 1 or 0"), "{output}");
    }
}

#[test]
fn the_library_reaches_a_grandchild_that_has_no_inherited_descriptors() {
    if installed(&["ibv_devices", "bash"]) {
        let close_all = "for fd in {3..300}; do eval \"exec $fd>&-\"; done";
        let (_, output) = finish(&format!("bash -c '{close_all}; sh -c ibv_devices; true'"));
        assert!(output.contains("pageferry") && !output.contains("ld.so"), "{output}");
    }
}

#[test]
fn programs_that_cannot_take_the_library_are_refused_with_the_reason() {
    let refused = |program: &str, reason: &str| {
        let (status, output) = finish(program);
        assert!(status == Some(1) && output.contains(reason), "{output}");
    };
    refused("no-such-program", "cannot find \"no-such-program\" in PATH");
    refused("/no/such/program", "No such file");
    refused("/", "not a file");

    let folder = scratch();
    let [source, program] = ["main.c", "static"].map(|name| folder.path().join(name));
    fs::write(&source, "int main(void) { return 0; }").unwrap();
    let built = Command::new("cc").arg("-static").arg(source).arg("-o").arg(&program).status();
    assert!(built.unwrap().success());
    refused(program.to_str().unwrap(), "linked statically");
    if rustix::process::geteuid().is_root() {
        // As `setcap cap_ipc_lock=ep` stores it.
        let value = [0x0200_0001_u32, 1 << 14, 0, 0, 0].map(u32::to_le_bytes).concat();
        rustix::fs::setxattr(&program, "security.capability", &value, XattrFlags::empty()).unwrap();
        refused(program.to_str().unwrap(), "file capabilities");
        fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
        refused(program.to_str().unwrap(), "setuid");
    }
}

#[test]
fn a_failed_connection_is_explained() {
    if installed(&["rdma_client"]) {
        let (status, output) = finish(&format!("rdma_client -s 127.0.0.1 -p {}", free_port()));
        assert_ne!(status, Some(0));
        assert!(output.contains("pageferry: ") && output.contains("nothing listens"), "{output}");
    }
}

/// The public functions of the library that `ibv_devices` or `rping` loads as `name`.
fn exports(name: &str) -> BTreeSet<String> {
    let loaded = Running::start(&mut run("sh -c 'ldd $(command -v rping)'")).succeed();
    let path = loaded.split_whitespace().find(|word| word.starts_with('/') && word.contains(name));
    let table = Command::new("objdump").arg("-T").arg(path.expect(&loaded)).output().unwrap();
    String::from_utf8(table.stdout)
        .unwrap()
        .lines()
        .filter(|line| line.contains(" DF .text") && !line.contains("PRIVATE"))
        .map(|line| line.split_whitespace().last().unwrap().to_owned())
        .collect()
}

#[test]
fn no_function_that_takes_an_object_is_left_to_the_real_libraries() {
    if !installed(&["rping", "objdump"]) {
        return;
    }
    let takes_no_object = |name: &str| {
        let parts = ["_str", "rate", "sysfs", "fork_range", "_kern", "register_driver"];
        // The other rsocket calls need a descriptor from `rsocket`.
        let needs_rsocket =
            name.starts_with('r') && !name.starts_with("rdma_") && name != "rsocket";
        needs_rsocket || parts.iter().any(|part| name.contains(part))
    };
    let (ours, real) = (exports("libpageferry"), &exports("libibverbs") | &exports("librdmacm"));
    assert!(real.contains("ibv_reg_mr") && real.contains("rdma_connect"));
    let missing: Vec<_> = real.difference(&ours).filter(|name| !takes_no_object(name)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
