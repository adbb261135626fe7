//! A peer that is frozen or cut off fails the connection. One that is slow or idle does not.

use std::net::TcpListener;
use std::time::Duration;

use pageferry_verbs::{ConnectionError, Error, SoftConfig, Status};

use super::relay::Mode;
use super::{carry, config, end, failure, loopback, pair, relayed};
use crate::fixture::{PATIENCE, Pair, noise};

const STALL: Duration = Duration::from_millis(800);

fn impatient() -> SoftConfig {
    SoftConfig { stall_timeout: STALL, ..config() }
}

/// Posts more than the sockets hold, and returns whether it all completed.
fn flood(Pair { client, server, .. }: &Pair) -> bool {
    let (near, far) = (client.region(&noise(1, 4 << 20)), server.blank(4 << 20));
    (0..32).for_each(|id| client.queue_pair.write(id, near.whole(), far.remote(0)).unwrap());
    let statuses: Vec<_> = (0..32).map(|_| client.sends.wait(PATIENCE).unwrap().status).collect();
    statuses.iter().all(|&status| status == Status::Success)
}

#[test]
fn a_listener_that_never_answers_fails_the_attempt() {
    let (frozen, client) = (TcpListener::bind(loopback()).unwrap(), end(&impatient()));
    let dialled = client
        .domain
        .device()
        .connect(&client.queue_pair, frozen.local_addr().unwrap(), b"")
        .unwrap();
    assert!(matches!(
        dialled.wait_established(),
        Err(Error::Connection(ConnectionError::Stalled(STALL)))
    ));
}

#[test]
fn a_caller_that_freezes_fails_the_accept() {
    let (client, server) = (end(&config()), end(&impatient()));
    let listener = server.domain.device().listen(loopback()).unwrap();
    let relay = super::Relay::to(listener.local_addr());
    let _dialled = client.domain.device().connect(&client.queue_pair, relay.addr, b"").unwrap();
    let request = listener.next(PATIENCE).unwrap();
    relay.set_all(Mode::Hold);
    assert_eq!(
        failure(&request.accept(&server.queue_pair, b"").unwrap()),
        ConnectionError::Stalled(STALL)
    );
}

#[test]
fn a_cut_fails_both_ends_whether_idle_busy_or_disconnecting() {
    let stages: [fn(&Pair); 3] =
        [|_| {}, |pair| assert!(!flood(pair)), |pair| pair.dialled.disconnect()];
    std::thread::scope(|scope| {
        for stage in stages {
            scope.spawn(move || {
                let (pair, relay) = relayed(&impatient());
                relay.set_all(Mode::Hold);
                stage(&pair);
                assert_eq!(
                    [failure(&pair.dialled), failure(&pair.accepted)],
                    [const { ConnectionError::Stalled(STALL) }; 2]
                );
            });
        }
    });
}

#[test]
fn one_lane_held_or_reset_fails_the_connection() {
    for mode in [Mode::Hold, Mode::Reset] {
        let (pair, relay) = relayed(&impatient());
        relay.set(1, mode);
        assert!(!flood(&pair));
        failure(&pair.accepted);
    }
}

#[test]
fn an_idle_spell_is_no_stall_even_if_the_peer_is_more_patient() {
    let pair = pair(&impatient(), &config());
    std::thread::sleep(2 * STALL);
    carry(&pair, b"still there");
}

#[test]
fn a_slow_link_is_no_stall_and_is_drained_after_a_disconnect() {
    let (pair, relay) = relayed(&impatient());
    let bytes = noise(1, 512 << 10);
    let (near, far) = (pair.client.region(&bytes), pair.server.blank(bytes.len()));
    relay.set_all(Mode::Slow(150_000));
    pair.client.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
    pair.client.sent();
    pair.dialled.disconnect();
    pair.accepted.wait_ended(PATIENCE).unwrap();
    pair.dialled.wait_ended(PATIENCE).unwrap();
    crate::fixture::assert_holds(&far, 0, &bytes);
}

#[test]
fn a_standard_peer_that_is_cut_off_in_mid_transfer_is_noticed() {
    if !super::process::is_behind_slow_link() {
        return;
    }
    let config = SoftConfig { extensions: false, ..impatient() };
    let pair = pair(&config, &config);
    carry(&pair, b"up");
    let cut = std::process::Command::new("ip").args(["link", "set", "lo", "down"]).status();
    assert!(cut.unwrap().success());
    assert!(!flood(&pair));
    assert_eq!(failure(&pair.dialled), ConnectionError::Stalled(STALL));
}
