//! The initiator's half of the handshake.

use std::net::SocketAddr;
use std::time::Duration;

use pageferry_iwarp::lane::{Join, Secret};
use pageferry_iwarp::setup::{self, Enhanced, REQUEST_KEY, Ready, Reply, Request, Verdict};
use pageferry_iwarp::{
    Control, Destination, Inbound, Outbound, Place, Segment, VERSION, Violation,
};
use socket2::Socket;

use super::talk::{Talk, all};
use super::{
    Wishes, bound_socket, claim_lanes, greeting, inet, keep_alive, key_at_one_end, milliseconds,
};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::link::{Parts, Terms};
use crate::soft::secure::Tls;
use crate::soft::stream::Stream;
use crate::{ConnectionError, Greeting};

/// The kernel's siw replies before it is ready, and misses a frame that comes too soon.
const SIW_SETTLES: Duration = Duration::from_millis(50);

pub(super) fn start_connecting(talk: &Talk, socket: &Socket, peer: SocketAddr) -> Outcome {
    // If it is refused, a relay on this host carries the connection as it does any other.
    let _ = socket.set_priority(talk.device.config.security.dial_priority());
    match socket.connect(&peer.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(Fault::socket(error)),
        _ => Ok(()),
    }
}

fn connecting(talk: &Talk, local: SocketAddr, peer: SocketAddr) -> Outcome<Socket> {
    let socket = bound_socket(local).map_err(Fault::socket)?;
    start_connecting(talk, &socket, peer).map(|()| socket)
}

pub(super) async fn from(
    talk: &Talk,
    local: SocketAddr,
    peer: SocketAddr,
    wishes: &Wishes,
) -> Outcome<(Parts, Greeting)> {
    dial(talk, reach(talk, connecting(talk, local, peer)?).await?, peer, wishes).await
}

/// Dials again for a moment if nobody listens: qperf and perftest tell their client to connect
/// just before they listen, and count on its being slower than we are.
pub(super) async fn reach_patiently(
    talk: &Talk,
    connecting_first: Outcome<Socket>,
    local: SocketAddr,
    peer: SocketAddr,
) -> Outcome<Stream> {
    let mut reached = async { reach(talk, connecting_first?).await }.await;
    for pause in [1, 2, 4, 8, 16, 32, 64].map(Duration::from_millis) {
        if !matches!(&reached, Err(Fault { error: ConnectionError::NobodyListens, .. })) {
            break;
        }
        // Keeps our port from being given away meanwhile.
        let _reserved = bound_socket(local).map_err(Fault::socket)?;
        talk.sleep(pause).await?;
        reached = async { reach(talk, connecting(talk, local, peer)?).await }.await;
    }
    reached
}

/// `first` has just connected.
pub(super) async fn dial(
    talk: &Talk,
    first: Stream,
    peer: SocketAddr,
    wishes: &Wishes,
) -> Outcome<(Parts, Greeting)> {
    let config = &talk.device.config;
    let first = secure(talk, first).await?;
    let enhanced = Enhanced {
        inbound_reads: wishes.responder_resources.into(),
        outbound_reads: wishes.initiator_depth.into(),
        // QEMU's destination speaks first, which only peer-to-peer mode allows.
        ready: Some(Ready::Write),
    };
    let terms = setup::Terms {
        crc: config.crc,
        enhanced: Some(enhanced),
        private_data: wishes.private_data.clone(),
    };
    talk.send(&first, &Request { terms, offer: config.extensions }.encode()).await?;

    let Reply { terms: theirs, verdict } = talk.receive(&first, Reply::parse).await?;
    let invitation = match verdict {
        Verdict::Standard => None,
        Verdict::Extended(invitation) if config.extensions && invitation.version > 0 => {
            Some(invitation)
        }
        Verdict::Extended(_) => return Err(Violation::Version.into()),
        Verdict::KeyAtOneEnd => return Err(key_at_one_end(false)),
        Verdict::Rejected => {
            return Err(ConnectionError::Rejected { private_data: theirs.private_data }.into());
        }
    };
    let (crc, greeting) = (config.crc || theirs.crc, greeting(&theirs));
    let mut parts = Parts {
        terms: Terms {
            extended: invitation.is_some(),
            confirms_writes: false,
            max_reads: wishes.initiator_depth.min(greeting.initiator_depth),
            peer_timeout: config.patience(),
        },
        streams: Vec::new(),
        inbound: Inbound::new(crc, invitation.is_some()),
        outbound: Outbound::new(crc),
        lanes_share: None,
    };

    if let Some(invitation) = invitation {
        let (wanted, share) = claim_lanes(&talk.device, crc);
        let (lanes, stall_ms) = (wanted.min(invitation.lanes), milliseconds(config.patience()));
        let hello = Control::Hello { version: VERSION.min(invitation.version), lanes, stall_ms };
        talk.say(&first, &mut parts.outbound, hello).await?;
        let local = inet(&first.socket().local_addr().map_err(Fault::socket)?);
        parts.streams =
            all((0..lanes).map(|lane| join(talk, local, peer, invitation.secret, lane))).await?;
        parts.lanes_share = share.filter(|_| lanes > 0);
        let Control::Welcome { stall_ms } = talk.hear(&first, &mut parts.inbound).await? else {
            return Err(Violation::Opcode.into());
        };
        parts.terms.peer_timeout = Duration::from_millis(stall_ms.into());
    } else {
        keep_alive(&first, config.patience())?;
        talk.pause(&first, SIW_SETTLES).await?;
        match theirs.enhanced.and_then(|enhanced| enhanced.ready) {
            Some(Ready::Write) => talk.send(&first, &ready_to_receive(crc)).await?,
            Some(Ready::Read) => {
                return Err(
                    Violation::Malformed("it wants a first message that was not offered").into()
                );
            }
            None => {}
        }
    }
    parts.streams.insert(0, talk.release(first)?);
    Ok((parts, greeting))
}

/// Waits until `socket` is connected and, with a key, the peer has proved that it has it.
async fn reach(talk: &Talk, socket: Socket) -> Outcome<Stream> {
    let stream = talk.adopt(socket)?;
    talk.until(|| match stream.socket().take_error() {
        Ok(None) => Ok(stream.socket().peer_addr().ok().map(drop)),
        Ok(Some(error)) | Err(error) => Err(Fault::socket(error)),
    })
    .await?;
    // The priority was for the firewall. Data keeps the host's usual traffic class.
    let _ = stream.socket().set_priority(0);
    Ok(stream)
}

/// Starts encryption, if there is a key.
async fn secure(talk: &Talk, mut stream: Stream) -> Outcome<Stream> {
    if let Some(key) = talk.device.config.security.key() {
        stream.encrypt(Tls::new(key, true)?);
        talk.until(|| stream.flush()).await?;
        match talk.until(|| stream.peek()).await {
            Ok(Some(byte)) if byte == REQUEST_KEY[0] => return Err(key_at_one_end(true)),
            Ok(Some(_)) => talk.until(|| stream.shake_hands()).await?,
            Ok(None) | Err(Fault { error: ConnectionError::Lost { .. }, .. }) => {
                let why = "the peer hung up on encryption: is it pageferry, and can it read its key file?";
                return Err(ConnectionError::Security(why.into()).into());
            }
            Err(fault) => return Err(fault),
        }
    }
    Ok(stream)
}

async fn join(
    talk: &Talk,
    mut local: SocketAddr,
    peer: SocketAddr,
    secret: Secret,
    lane: u8,
) -> Outcome<Stream> {
    local.set_port(0);
    // Its peer did listen, so this must not read as if nobody did.
    let refused = |fault: Fault| match fault.error {
        ConnectionError::NobodyListens => ConnectionError::Abandoned.into(),
        _ => fault,
    };
    let stream =
        async { reach(talk, connecting(talk, local, peer)?).await }.await.map_err(refused)?;
    let stream = secure(talk, stream).await?;
    talk.send(&stream, &Join::encode(secret, lane)).await?;
    talk.release(stream)
}

/// An empty Write. Tickets mean nothing to a standard peer, so it need not be counted.
fn ready_to_receive(crc: bool) -> Vec<u8> {
    let (mut frame, destination) = (Vec::new(), Destination::Write(Place { key: 0, addr: 0 }));
    Outbound::new(crc)
        .segment(&mut frame, Segment { destination, len: 0, last: true })
        .close(&mut frame);
    frame
}
