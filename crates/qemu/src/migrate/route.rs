//! Chooses how the guest travels: over `rdma:` if that can carry it, and else as QEMU's ordinary stream.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, bail, ensure};
use pageferry_units::input::Address;
use serde::Serialize;
use serde_json::json;

use super::agent::Request;
use super::limits::SAFE_WITHOUT_PIN_ALL;
use super::local::Question;
use super::options::{Options, Transport};
use super::preflight::inspect;
use super::probe::Relay;
use super::settings::Settings;
use super::shape::Shape;
use super::side::Side;

/// The ports to choose from where no relay says which.
const PORTS: RangeInclusive<u16> = 4444..=4507;

/// What carries a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Way {
    Rdma,
    /// QEMU's ordinary stream, through the relays.
    Relay,
    /// QEMU's ordinary stream, by itself.
    Tcp,
}

#[derive(Debug)]
pub(super) struct Route {
    pub way: Way,
    /// Why `rdma:` cannot carry this guest.
    pub obstacle: Option<String>,
    /// `None` if neither QEMU's device can be seen.
    pub is_encrypted: Option<bool>,
    /// False if `rdma:` registers memory chunk by chunk, which needs a higher first downtime limit.
    pub pin_all: bool,
    /// Where the destination listens. It has no port if any of `ports` will do.
    pub listen: Address,
    pub ports: RangeInclusive<u16>,
    address: Address,
}

impl Route {
    /// Fails if there is no way, or only one that would expose the guest.
    pub(super) fn choose<'w>(
        source: &mut Side<'w>,
        destination: &mut Side<'w>,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let shapes = [inspect(source, Shape::of)?, inspect(destination, Shape::of)?];
        if let Some(mismatch) = shapes[0].mismatch(&shapes[1]) {
            bail!(mismatch);
        }
        let settings = [inspect(source, Settings::read)?, inspect(destination, Settings::read)?];
        let (address, target) = numeric(&match &options.address {
            Some(address) => address.clone(),
            None => address_by_ssh(destination)?,
        })?;
        // Names are looked up here, once: on the destination its own name often means 127.0.1.1.
        let mut listen =
            options.listen.as_ref().map_or(Ok(address.clone()), |it| numeric(it).map(|it| it.0))?;
        listen.port = listen.port.or(address.port);

        let obstacle = match options.way {
            Transport::Tcp => None,
            _ => obstacle([source, destination], &shapes, &settings, options.way)?,
        };
        // Pin-all is faster, but QEMU then counts zero pages against the bandwidth, although they hardly use the link.
        let needs_pin_all =
            options.max_downtime < SAFE_WITHOUT_PIN_ALL || shapes[0].has_gigantic_pages();
        let route = Self {
            way: Way::Rdma,
            is_encrypted: has_key([source, destination]),
            pin_all: options.pin_all.unwrap_or(options.bandwidth.is_none() || needs_pin_all),
            obstacle,
            listen,
            ports: PORTS,
            address,
        };
        match (options.way, &route.obstacle) {
            (Transport::Rdma, Some(obstacle)) => {
                bail!("{obstacle}; without --way rdma it moves as an ordinary stream")
            }
            (Transport::Auto | Transport::Rdma, None) => Ok(route),
            _ => route.into_stream(source, target, &settings, options.insecure),
        }
    }

    fn into_stream(
        self,
        source: &mut Side<'_>,
        target: SocketAddr,
        [ours, theirs]: &[Settings; 2],
        insecure: bool,
    ) -> anyhow::Result<Self> {
        ensure!(
            ours.expects_tls() == theirs.expects_tls(),
            "only one side has tls-creds set; set it on both, or to \"\""
        );
        ensure!(
            ours.has("x-ignore-shared") == theirs.has("x-ignore-shared"),
            "only one side has x-ignore-shared on; switch it on or off on both"
        );
        let is_loopback = target.ip().to_canonical().is_loopback();
        let relay = if is_loopback { Err(String::new()) } else { self.relay(source, target) };
        let is_encrypted = ours.expects_tls() || relay.as_ref().is_ok_and(|relay| relay.has_key);
        if !(is_encrypted || is_loopback || insecure) {
            let why = self.obstacle.map(|obstacle| format!("{obstacle}, so ")).unwrap_or_default();
            let exposed = relay.err().unwrap_or("the source's relay has no key".into());
            bail!(
                "{why}the guest has to go as QEMU's ordinary stream, and that would be clear text: {exposed}. \
                 With `pageferry setup relay --key FILE` on both hosts it is encrypted; --insecure sends it in clear"
            );
        }
        let (way, ports) = relay.map_or((Way::Tcp, PORTS), |relay| (Way::Relay, relay.ports));
        Ok(Self { way, ports, is_encrypted: Some(is_encrypted), pin_all: true, ..self })
    }

    /// The source's relay, or why it would not carry the stream.
    fn relay(&self, source: &mut Side<'_>, target: SocketAddr) -> Result<Relay, String> {
        let unseen = "the source's relay cannot be seen from here, only on its host as QEMU's user or root, or \
                      with --from ssh://HOST/PATH";
        let relay: Result<Relay, String> =
            source.inquire(Question::Relay { target }).ok_or(unseen)?;
        let relay = relay.map_err(|reason| format!("on the source, {reason}"))?;
        match self.address.port {
            Some(port) if !relay.ports.contains(&port) => Err(format!(
                "the relay carries the ports {} to {}, so leave {port} out of --address",
                relay.ports.start(),
                relay.ports.end()
            )),
            _ => Ok(relay),
        }
    }

    /// Where the source connects and where the destination listens, once that has its `port`.
    pub(super) fn endpoints(&self, port: u16) -> [Address; 2] {
        // With a port of its own in --listen, the two differ by the operator's design.
        let outside = if self.listen.port.is_some() { *self.ports.start() } else { port };
        [self.address.or_port(outside), self.listen.or_port(port)]
    }

    pub(super) fn uri(&self, address: &Address) -> String {
        format!("{}:{address}", if self.way == Way::Rdma { "rdma" } else { "tcp" })
    }
}

/// Why `rdma:` cannot carry the guest from the one side to the other, if it cannot.
fn obstacle(
    mut sides: [&mut Side<'_>; 2],
    shapes: &[Shape; 2],
    settings: &[Settings; 2],
    transport: Transport,
) -> anyhow::Result<Option<String>> {
    let memory = inspect(sides[0], |monitor| monitor.run("query-memory-devices"))?;
    let has_virtio_mem =
        memory.as_array().into_iter().flatten().any(|it| it["type"] == "virtio-mem");
    let mut obstacles = vec![
        (has_virtio_mem, "the guest has a virtio-mem device, with which QEMU refuses rdma:".to_owned()),
        (
            shapes[0].tables_differ(&shapes[1]),
            "the firmware tables differ in size, as with other -acpitable files, and rdma: cannot resize them".to_owned(),
        ),
        (
            !sides[1].monitor.version().can_listen_on_rdma(),
            "the destination is one of QEMU 8.2.0 to 8.2.2, which corrupt their heap when they listen on rdma:".to_owned(),
        ),
    ];
    let has_key = has_key([sides[0], sides[1]]) == Some(true);
    for (side, settings) in sides.iter_mut().zip(settings) {
        let (role, lacks_rdma) = (side.role, lacks_rdma(side));
        // A QEMU that we did not start may have a NIC, but nobody has said that clear text will do there.
        let is_foreign = side.situation.as_ref().is_some_and(|it| {
            it.device.is_none() && (transport == Transport::Auto || !it.has_kernel_device)
        });
        obstacles.extend([
            (lacks_rdma, format!("the {role}'s QEMU was built without RDMA support")),
            (is_foreign, format!("the {role}'s QEMU was not started by `pageferry run`")),
            (settings.has("x-ignore-shared"), format!("the {role} has x-ignore-shared on, which does not work over rdma:")),
            (
                settings.expects_tls() && !has_key,
                format!("the {role} has tls-creds set, but QEMU cannot encrypt rdma:, and no key was seen in its place"),
            ),
        ]);
    }
    if let [Some(ours), Some(theirs)] = sides.map(|side| side.situation.as_ref()?.device.clone()) {
        let differ = ours != theirs && transport == Transport::Auto;
        obstacles.push((
            differ,
            format!("the source uses the device {ours} and the destination {theirs}"),
        ));
    }
    Ok(obstacles.into_iter().find_map(|(holds, obstacle)| holds.then_some(obstacle)))
}

/// A key works only if both sides have it, so to see it on one is enough.
fn has_key(sides: [&Side<'_>; 2]) -> Option<bool> {
    sides.iter().filter_map(|side| Some(side.situation.as_ref()?.has_key)).max()
}

/// Only a build with RDMA has this type. It is no device, so QEMU refuses either way, and creates nothing.
fn lacks_rdma(side: &mut Side<'_>) -> bool {
    let answer =
        side.monitor.call("device-list-properties", json!({"typename": "qio-channel-rdma"}));
    answer.is_err_and(|error| error.to_string().contains("not found"))
}

fn address_by_ssh(destination: &mut Side<'_>) -> anyhow::Result<Address> {
    let address =
        destination.request::<String>(&Request::Address).and_then(|text| text.parse().ok());
    // The source would call itself.
    address
        .filter(|it| numeric(it).is_ok_and(|(_, at)| !at.ip().to_canonical().is_loopback()))
        .context("ssh does not tell where the source can reach the destination; give --address")
}

fn numeric(address: &Address) -> anyhow::Result<(Address, SocketAddr)> {
    // An interface's name means nothing on this host.
    let (bare, zone) = address.host.split_at(address.host.find('%').unwrap_or(address.host.len()));
    let bare = Address { host: bare.to_owned(), port: address.port.or(Some(*PORTS.start())) };
    let found = crate::network::resolve(&bare)
        .with_context(|| format!("cannot find the host {}", address.host))?;
    Ok((Address { host: format!("{}{zone}", found.ip()), port: address.port }, found))
}
