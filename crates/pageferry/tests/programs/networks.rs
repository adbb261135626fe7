//! Programs that look at every network interface, each in network namespaces of its own.

use std::process::Command;

use crate::support::{Running, installed, present, run};

/// `script` in a network that has nothing but loopback, if there can be one.
fn alone(options: &str, script: &str) -> Option<Command> {
    let unshare = format!("{options} -- unshare --map-root-user --net");
    let (status, _) = Running::start(run(&unshare).arg("true")).finish();
    let mut command = run(&unshare);
    command.args(["sh", "-c", script, "sh"]);
    (installed(&["ip"]) && present(status == Some(0), "user and network namespaces"))
        .then_some(command)
}

/// Runs a server on port 47592 of 192.0.2.1, and its client on another host.
fn between_hosts(options: &str, server: &str, client: &str) -> Option<String> {
    let mut command = alone(options, include_str!("two_hosts.sh"))?;
    Some(Running::start(command.args([server, client])).succeed())
}

fn fi_pingpong(endpoint: &str) -> String {
    format!("timeout 50 fi_pingpong -p verbs -e {endpoint} -c -I 5 -S 70000")
}

#[test]
fn libfabric_needs_no_flag_on_one_host_with_or_without_a_network() {
    let network =
        "ip link add near type veth; ip address add 192.0.2.1/24 dev near; ip link set near up";
    for (endpoint, set_up) in [("msg", ":"), ("rdm", network)] {
        let program = fi_pingpong(endpoint);
        let script = format!(
            "set -e; ip link set lo up; {set_up}; {program} &
             until grep -q :B9E8 /proc/net/tcp; do kill -0 $!; sleep 0.02; done
             {program} 127.0.0.1; wait $!"
        );
        let Some(mut command) = alone("", &script).filter(|_| installed(&["fi_pingpong"])) else {
            return;
        };
        let output = Running::start(&mut command).succeed();
        assert_eq!(output.matches("=5").count(), 2, "{output}");
    }
}

#[test]
fn libfabric_gives_another_host_an_address_that_it_can_reach() {
    let program = fi_pingpong("msg");
    if installed(&["fi_pingpong"])
        && let Some(output) = between_hosts("--insecure", &program, &format!("{program} 192.0.2.1"))
    {
        assert_eq!(output.matches("=5").count(), 2, "{output}");
    }
}

#[test]
fn listening_on_an_outward_address_needs_a_choice() {
    let script = "ip link set lo up; ip address add 192.0.2.1/32 dev lo; rping -s -a 192.0.2.1";
    if let Some(mut command) = alone("", script).filter(|_| installed(&["rping"])) {
        let (status, output) = Running::start(&mut command).finish();
        assert_ne!(status, Some(0));
        let line =
            output.lines().find(|line| line.starts_with("pageferry: refusing")).expect(&output);
        assert!(line.contains("--key") && line.contains("--insecure"), "{line}");
    }
}

#[test]
fn without_a_flag_a_server_on_every_address_is_out_of_other_hosts_reach_and_says_so() {
    if !installed(&["rdma_server", "rdma_client", "socat"]) {
        return;
    }
    for (options, wildcard, is_open) in
        [("", "0.0.0.0", false), ("", "::", false), ("--insecure", "::", true)]
    {
        let server = format!("timeout 50 rdma_server -p 47592 -s {wildcard}");
        let client = "socat -u /dev/null TCP:192.0.2.1:47592 && echo reached || :
                      nsenter --net=/proc/$1/ns/net rdma_client -p 47592 -s 127.0.1.1";
        let Some(output) = between_hosts(options, &server, client) else { return };
        assert_eq!(output.contains("reached"), is_open, "{output}");
        assert_eq!(output.contains("on loopback only"), !is_open, "{output}");
    }
}
