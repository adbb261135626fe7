//! A real sshd with keys of its own, and an `ssh` that knows it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use pageferry_lab::Qemu;
use tempfile::TempDir;

use super::{PAGEFERRY, free_address, lacks, wait_until};

const SSHD: &str = "/usr/sbin/sshd";

pub(crate) struct Sshd {
    pub address: SocketAddr,
    child: Child,
    folder: TempDir,
}

impl Sshd {
    pub(crate) fn on_loopback() -> Option<Self> {
        Self::start(&[], free_address().parse().unwrap())
    }

    /// `None` if the test has to be skipped. `wrapper` goes before sshd.
    pub(crate) fn start(wrapper: &[OsString], address: SocketAddr) -> Option<Self> {
        let is_root = rustix::process::geteuid().is_root();
        if lacks("root and sshd", is_root && Path::new(SSHD).exists()) {
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        let at = folder.path().display();
        let server = format!(
            "ListenAddress {address}\nHostKey {at}/key\nAuthorizedKeysFile {at}/key.pub\nPidFile none\n\
             StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n\
             PermitUserRC no\nSetEnv PATH={at}/far:/usr/bin:/bin HOME={at}\n"
        );
        let client = format!(
            "IdentityFile {at}/key\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n\
             StrictHostKeyChecking accept-new\nUserKnownHostsFile {at}/known\nKexAlgorithms curve25519-sha256\n"
        );
        fs::write(folder.path().join("sshd_config"), server).unwrap();
        fs::write(folder.path().join("ssh_config"), client).unwrap();
        // A shell writes the script, as a fork of ours that held it open would keep it from running.
        let set_up = format!(
            r#"ssh-keygen -q -t ed25519 -N '' -f key && mkdir near far &&
               printf '#!/bin/sh\necho $$ >>{at}/clients\nexec /usr/bin/ssh -F {at}/ssh_config "$@"\n' >near/ssh &&
               chmod +x near/ssh"#
        );
        assert!(
            Command::new("sh")
                .args(["-c", &set_up])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
        symlink(PAGEFERRY, folder.path().join("far/pageferry")).unwrap();

        let script = format!(
            "mount -t tmpfs none /run && mkdir /run/sshd && exec {SSHD} -D -e -f {at}/sshd_config"
        );
        let log = folder.path().join("log");
        let mut command = Command::new("env");
        command.args(wrapper).args(["unshare", "--mount", "sh", "-c", &script]);
        let child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let sshd = Self { address, child, folder };
        wait_until("sshd listens", || fs::read_to_string(&log).unwrap().contains("listening"));
        Some(sshd)
    }

    /// The spare monitor of `qemu`, through this sshd.
    pub(crate) fn monitor(&self, qemu: &Qemu) -> PathBuf {
        format!("ssh://root@{}{}", self.address, qemu.spare_monitor().display()).into()
    }

    /// The words that start a program whose `ssh` can log in here.
    pub(crate) fn client(&self) -> Vec<OsString> {
        let path = std::env::var("PATH").unwrap();
        vec!["env".into(), format!("PATH={}/near:{path}", self.folder.path().display()).into()]
    }

    /// The process id of the first `ssh` that was started so.
    pub(crate) fn first_client(&self) -> u32 {
        let clients = fs::read_to_string(self.folder.path().join("clients")).unwrap();
        clients.lines().next().unwrap().parse().unwrap()
    }

    /// Makes `script` the pageferry that logins find.
    pub(crate) fn replace_pageferry(&self, script: &str) {
        let write =
            r#"rm pageferry && printf '#!/bin/sh\n%s\n' "$0" >pageferry && chmod +x pageferry"#;
        let mut shell = Command::new("sh");
        assert!(
            shell
                .args(["-c", write, script])
                .current_dir(self.folder.path().join("far"))
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
