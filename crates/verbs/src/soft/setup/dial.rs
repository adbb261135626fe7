//! The initiator's half of the handshake.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use pageferry_iwarp::lane::{Join, Secret};
use pageferry_iwarp::setup::{self, Enhanced, Offer, REQUEST_KEY, Ready, Reply, Request, Verdict};
use pageferry_iwarp::{Control, Destination, Outbound, Place, Segment, VERSION, Violation};
use socket2::Socket;

use super::handshake::{Handshake, all};
use super::socket::{bound_socket, inet, keep_alive};
use super::terms::{self, claim_lanes, greeting, key_at_one_end, milliseconds};
use crate::soft::config::SoftConfig;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::link::Parts;
use crate::soft::quirks::{PERFTEST_REDIAL_PAUSES_MS, SIW_SETTLES_AFTER_REPLYING};
use crate::soft::secure::Tls;
use crate::soft::shared::MAX_READS;
use crate::soft::stream::Stream;
use crate::{ConnectionError, Greeting};

pub(super) fn start_connecting(
    handshake: &Handshake,
    socket: &Socket,
    peer: SocketAddr,
) -> Outcome {
    // If it is refused, a relay on this host carries the connection as it does any other.
    let _ = socket.set_priority(handshake.device.config.security.dial_priority());
    match socket.connect(&peer.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(Fault::socket(error)),
        _ => Ok(()),
    }
}

async fn connect(handshake: &Handshake, socket: Socket, peer: SocketAddr) -> Outcome<Stream> {
    start_connecting(handshake, &socket, peer)?;
    reach(handshake, socket).await
}

pub(super) async fn from_anywhere(
    handshake: &Handshake,
    peer: SocketAddr,
    params: &Greeting,
) -> Outcome<(Parts, Greeting)> {
    let socket = bound_socket((Ipv4Addr::UNSPECIFIED, 0).into()).map_err(Fault::socket)?;
    let first = connect(handshake, socket, peer).await?;
    dial(handshake, first, peer, params).await
}

/// A connection whose two ends are one: TCP hands a socket that dials itself all that it sends.
pub(super) async fn itself(handshake: &Handshake) -> Outcome<Parts> {
    let socket = bound_socket((Ipv4Addr::LOCALHOST, 0).into()).map_err(Fault::socket)?;
    let own_addr = inet(&socket.local_addr().map_err(Fault::socket)?);
    let mut parts = terms::parts(&handshake.device.config, true, false, true, MAX_READS);
    parts.terms.version = VERSION;
    parts.streams.push(handshake.release(connect(handshake, socket, own_addr).await?)?);
    Ok(parts)
}

/// Dials again for a moment if nobody listens.
pub(super) async fn reach_patiently(
    handshake: &Handshake,
    connecting_first: Outcome<Socket>,
    local: SocketAddr,
    peer: SocketAddr,
) -> Outcome<Stream> {
    let mut reached = async { reach(handshake, connecting_first?).await }.await;
    for pause in PERFTEST_REDIAL_PAUSES_MS.map(Duration::from_millis) {
        if !matches!(&reached, Err(Fault { error: ConnectionError::NobodyListens, .. })) {
            break;
        }
        // Keeps our port from being given away meanwhile.
        let _reserved = bound_socket(local).map_err(Fault::socket)?;
        handshake.sleep(pause).await?;
        reached = connect(handshake, bound_socket(local).map_err(Fault::socket)?, peer).await;
    }
    reached
}

pub(super) fn request(config: &SoftConfig, params: &Greeting) -> Request {
    let enhanced = Enhanced {
        inbound_reads: params.responder_resources.into(),
        outbound_reads: params.initiator_depth.into(),
        // Only peer-to-peer mode lets the responder speak first.
        ready: Some(Ready::Write),
    };
    let (crc, private_data) = (config.crc, params.private_data.clone());
    let offer = if config.extensions { Offer::Later } else { Offer::None };
    Request { terms: setup::Terms { crc, enhanced: Some(enhanced), private_data }, offer }
}

/// `first` has just connected.
pub(super) async fn dial(
    handshake: &Handshake,
    first: Stream,
    peer: SocketAddr,
    params: &Greeting,
) -> Outcome<(Parts, Greeting)> {
    let config = &handshake.device.config;
    let first = secure(handshake, first).await?;
    handshake.send(&first, &request(config, params).encode()).await?;

    let Reply { terms: theirs, verdict } = handshake.receive(&first, Reply::parse).await?;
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
    let max_reads = params.initiator_depth.min(greeting.initiator_depth);
    let mut parts = terms::parts(config, true, crc, invitation.is_some(), max_reads);

    if let Some(invitation) = invitation {
        let version = VERSION.min(invitation.version);
        let (wanted, share) = claim_lanes(config, crc, version == 1);
        let (lanes, stall_ms) = (wanted.min(invitation.lanes), milliseconds(config.patience()));
        let hello = Control::Hello { version, lanes, stall_ms };
        (parts.terms.version, parts.terms.lanes, parts.secret) =
            (version, lanes.into(), invitation.secret);
        handshake.say(&first, &mut parts.outbound, hello).await?;
        parts.streams =
            all((0..lanes).map(|lane| join(handshake, &first, peer, invitation.secret, lane)))
                .await?;
        parts.lanes_share = share.filter(|_| lanes > 0);
        let Control::Welcome { stall_ms } = handshake.hear(&first, &mut parts.inbound).await?
        else {
            return Err(Violation::Opcode.into());
        };
        parts.peer_timeout = Duration::from_millis(stall_ms.into());
    } else {
        keep_alive(&first, config.patience())?;
        handshake.pause(&first, SIW_SETTLES_AFTER_REPLYING).await?;
        match theirs.enhanced.and_then(|enhanced| enhanced.ready) {
            Some(Ready::Write) => handshake.send(&first, &ready_to_receive(crc)).await?,
            Some(Ready::Read) => {
                return Err(
                    Violation::Malformed("it wants a first message that was not offered").into()
                );
            }
            None => {}
        }
    }
    parts.streams.insert(0, handshake.release(first)?);
    Ok((parts, greeting))
}

/// Waits until `socket` is connected and, with a key, the peer has proved that it has it.
async fn reach(handshake: &Handshake, socket: Socket) -> Outcome<Stream> {
    let stream = handshake.adopt(socket)?;
    handshake
        .until(|| match stream.socket().take_error() {
            Ok(None) => Ok(stream.socket().peer_addr().ok().map(drop)),
            Ok(Some(error)) | Err(error) => Err(Fault::socket(error)),
        })
        .await?;
    // The priority was for the firewall. Data keeps the host's usual traffic class.
    let _ = stream.socket().set_priority(0);
    Ok(stream)
}

/// Starts encryption, if there is a key.
async fn secure(handshake: &Handshake, mut stream: Stream) -> Outcome<Stream> {
    if let Some(key) = handshake.device.config.security.key() {
        stream.encrypt(Tls::new(key, true)?);
        handshake.until(|| stream.flush()).await?;
        match handshake.until(|| stream.peek()).await {
            Ok(Some(byte)) if byte == REQUEST_KEY[0] => return Err(key_at_one_end(true)),
            Ok(Some(_)) => handshake.until(|| stream.shake_hands()).await?,
            Ok(None) | Err(Fault { error: ConnectionError::Lost { .. }, .. }) => {
                let why = "the peer hung up on encryption: is it pageferry, and can it read its key file?";
                return Err(ConnectionError::Security(why.into()).into());
            }
            // The first message is the only large one of a handshake.
            Err(Fault {
                error: ConnectionError::Unanswered(_) | ConnectionError::Stalled(_),
                ..
            }) if stream.info().is_unacknowledged_for(Duration::ZERO) => {
                return Err(ConnectionError::PacketsLost.into());
            }
            Err(fault) => return Err(fault),
        }
    }
    Ok(stream)
}

async fn join(
    handshake: &Handshake,
    first: &Stream,
    peer: SocketAddr,
    secret: Secret,
    lane: u8,
) -> Outcome<Stream> {
    let mut local = inet(&first.socket().local_addr().map_err(Fault::socket)?);
    local.set_port(0);
    let socket = bound_socket(local).map_err(Fault::socket)?;
    first.avoid_pacing_nearby(&socket);
    // Its peer did listen, so this must not read as if nobody did.
    let refused = |fault: Fault| match fault.error {
        ConnectionError::NobodyListens => ConnectionError::Abandoned.into(),
        _ => fault,
    };
    let stream = connect(handshake, socket, peer).await.map_err(refused)?;
    let stream = secure(handshake, stream).await?;
    handshake.send(&stream, &Join::encode(secret, lane)).await?;
    handshake.release(stream)
}

/// An empty Write. Tickets mean nothing to a standard peer, so it need not be counted.
fn ready_to_receive(crc: bool) -> Vec<u8> {
    let (mut frame, destination) = (Vec::new(), Destination::Write(Place { key: 0, addr: 0 }));
    Outbound::new(crc)
        .segment(&mut frame, Segment { destination, len: 0, last: true })
        .close(&mut frame);
    frame
}
