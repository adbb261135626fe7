//! Two connected ends on the device under test.

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use pageferry_verbs::{
    Access, Completion, CompletionQueue, Connection, Device, Domain, QueuePair, QueuePairConfig,
    Region, SoftConfig,
};

const DEVICE: &str = "PAGEFERRY_TEST_DEVICE";

/// Only a test that is failing waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn device() -> Device {
    match env::var(DEVICE) {
        Ok(name) => Device::nic(Some(name.trim())).unwrap_or_else(|error| panic!("{error}")),
        Err(_) => Device::soft(SoftConfig { lanes: Some(5), ..SoftConfig::default() }),
    }
}

/// Where the device under test can listen, on any port.
pub(crate) fn address() -> SocketAddr {
    if is_soft() {
        return (Ipv4Addr::LOCALHOST, 0).into();
    }
    let ip = env::var("PAGEFERRY_TEST_ADDR").ok().and_then(|text| text.trim().parse().ok());
    SocketAddr::new(ip.expect("set PAGEFERRY_TEST_ADDR to the NIC's IP address"), 0)
}

pub(crate) struct End {
    pub(crate) queue_pair: QueuePair,
    pub(crate) sends: CompletionQueue,
    pub(crate) receives: CompletionQueue,
    pub(crate) domain: Domain,
}

impl End {
    pub(crate) fn new(device: &Device) -> Self {
        Self::with(device, |_, _| {})
    }

    pub(crate) fn with(
        device: &Device,
        adjust: impl FnOnce(&mut QueuePairConfig, &Domain),
    ) -> Self {
        let domain = device.domain().unwrap();
        let sends = device.completion_queue(1024).unwrap();
        let mut config = QueuePairConfig {
            receive_completions: device.completion_queue(1024).unwrap(),
            max_slices: 4,
            ..QueuePairConfig::new(&sends)
        };
        adjust(&mut config, &domain);
        let receives = config.receive_completions.clone();
        Self { queue_pair: domain.queue_pair(config).unwrap(), sends, receives, domain }
    }

    /// A region that holds `bytes`, and that the peer may write and read.
    pub(crate) fn region(&self, bytes: &[u8]) -> Region {
        let region = self.blank(bytes.len());
        region.memory().write_at(0, bytes).unwrap();
        region
    }

    pub(crate) fn blank(&self, len: usize) -> Region {
        self.domain.allocate(len, Access::all_remote()).unwrap()
    }

    pub(crate) fn sent(&self) -> Completion {
        self.sends.wait(PATIENCE).unwrap().check().unwrap()
    }

    pub(crate) fn received(&self) -> Completion {
        self.receives.wait(PATIENCE).unwrap().check().unwrap()
    }
}

pub(crate) struct Pair {
    pub(crate) client: End,
    pub(crate) server: End,
    pub(crate) dialled: Connection,
    pub(crate) accepted: Connection,
}

impl Pair {
    pub(crate) fn new() -> Self {
        Self::on(&device(), &device())
    }

    pub(crate) fn on(client: &Device, server: &Device) -> Self {
        Self::of(End::new(client), End::new(server))
    }

    pub(crate) fn of(client: End, server: End) -> Self {
        Self::through(client, server, address(), |addr| addr)
    }

    /// The server listens on `addr`, and the client dials what `route` makes of that.
    pub(crate) fn through(
        client: End,
        server: End,
        addr: SocketAddr,
        route: impl FnOnce(SocketAddr) -> SocketAddr,
    ) -> Self {
        let listener = server.domain.device().listen(addr).unwrap();
        let peer = route(listener.local_addr());
        let dialled = client.domain.device().connect(&client.queue_pair, peer, b"").unwrap();
        let accepted = listener.next(PATIENCE).unwrap().accept(&server.queue_pair, b"").unwrap();
        drop(listener);
        dialled.wait_established().unwrap();
        accepted.wait_established().unwrap();
        Self { client, server, dialled, accepted }
    }

    /// Returns once all that the client has posted so far is in place.
    pub(crate) fn settle(&self) {
        let (from, into) = (self.client.blank(1), self.server.blank(1));
        self.server.queue_pair.receive(u64::MAX, into.whole()).unwrap();
        self.client.queue_pair.send(u64::MAX, from.whole()).unwrap();
        assert_eq!(self.server.received().id, u64::MAX);
        while self.client.sent().id != u64::MAX {}
    }
}

/// Bytes that neither repeat nor compress.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn bytes_at(region: &Region, range: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    region.memory().read_at(range.start, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub(crate) fn assert_holds(region: &Region, offset: usize, expected: &[u8]) {
    let found = bytes_at(region, offset..offset + expected.len());
    if found != expected {
        let first = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{} bytes at {offset} differ, first at {first:?}", expected.len());
    }
}

pub(crate) fn is_soft() -> bool {
    env::var_os(DEVICE).is_none()
}

/// The kernel's siw falls short of the verbs in several ways, which docs/registration.md lists.
pub(crate) fn is_siw() -> bool {
    !is_soft()
        && std::fs::exists("/sys/module/siw").is_ok_and(|loaded| loaded)
        && device().attributes().transport == pageferry_verbs::Transport::Iwarp
}
