//! The part of a session that rustls does: the handshake, and deriving later keys.

use std::sync::Arc;

use either::Either::{self, Left as Client, Right as Server};
use either::for_both;
use rustls::Error;
use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::kernel::KernelConnection;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};

use super::buffers::{Incoming, Outgoing};
use super::cipher::Cipher;
use super::identity::Identity;
use super::record;

/// The most that a peer, which has proved nothing yet, can have us keep of an unfinished message.
/// Ours are under 2 KiB.
const MAX_PENDING_LEN: usize = 32 << 10;

pub(super) struct Handshake {
    side: Either<UnbufferedClientConnection, UnbufferedServerConnection>,
    /// Raw input in whole records that rustls has seen, and needs until their message is complete.
    pending_len: usize,
}

/// Where rustls has stopped.
#[derive(PartialEq)]
enum Step {
    Again,
    NeedsInput,
    Done,
}

impl Handshake {
    pub(super) fn new(identity: Arc<Identity>, is_client: bool) -> Result<Self, Error> {
        let side = if is_client {
            let config = identity.client()?.into();
            Client(UnbufferedClientConnection::new(config, Identity::server_name())?)
        } else {
            Server(UnbufferedServerConnection::new(identity.server()?.into())?)
        };
        Ok(Self { side, pending_len: 0 })
    }

    /// Goes as far as `incoming` allows, and returns whether that was the end. Rustls is shown one
    /// more record at a time, so that those behind the handshake stay in `incoming`.
    pub(super) fn advance(
        &mut self,
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> Result<bool, Error> {
        loop {
            let raw = incoming.raw();
            let record_end = record::claimed_len(&raw[self.pending_len..])
                .map(|len| self.pending_len + len)
                .filter(|&end| end <= raw.len());
            // It also sees the start of a record, to refuse at once what is not TLS.
            let mut shown = record_end.unwrap_or(raw.len());
            if shown > MAX_PENDING_LEN {
                return Err(rustls::InvalidMessage::HandshakePayloadTooLarge.into());
            }
            self.pending_len = record_end.unwrap_or(self.pending_len);
            loop {
                let (used, step) = self.step(&mut incoming.raw()[..shown], outgoing);
                incoming.consume_raw(used);
                (shown, self.pending_len) = (shown - used, self.pending_len.saturating_sub(used));
                match step {
                    Ok(Step::Again) => {}
                    Ok(Step::NeedsInput) if record_end.is_some() => break,
                    Ok(step) => return Ok(step == Step::Done),
                    Err(error) => {
                        // An alert may be waiting, which tells the peer why.
                        while for_both!(&self.side, side => side.wants_write())
                            && self.step(&mut [], outgoing).1.is_ok()
                        {}
                        return Err(error);
                    }
                }
            }
        }
    }

    /// Once it is done: the ciphers for sending and for receiving, and the source of their successors.
    pub(super) fn into_keys(self) -> Result<(Cipher, Cipher, KeySchedule), Error> {
        let (secrets, side) = match self.side {
            Client(client) => (client.dangerous_into_kernel_connection())
                .map(|(secrets, client)| (secrets, Client(client))),
            Server(server) => (server.dangerous_into_kernel_connection())
                .map(|(secrets, server)| (secrets, Server(server))),
        }?;
        Ok((Cipher::new(secrets.tx)?, Cipher::new(secrets.rx)?, KeySchedule(side)))
    }

    /// Also returns how much of `input` is used up.
    fn step(&mut self, input: &mut [u8], outgoing: &mut Outgoing) -> (usize, Result<Step, Error>) {
        for_both!(&mut self.side, side => obey(side.process_tls_records(input), outgoing))
    }
}

fn obey<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    outgoing: &mut Outgoing,
) -> (usize, Result<Step, Error>) {
    let step = status.state.and_then(|state| match state {
        ConnectionState::EncodeTlsData(record) => {
            outgoing.append(|buffer| encode(record, buffer)).map(|()| Step::Again)
        }
        ConnectionState::TransmitTlsData(flight) => {
            flight.done();
            Ok(Step::Again)
        }
        ConnectionState::BlockedHandshake => Ok(Step::NeedsInput),
        ConnectionState::WriteTraffic(_) => Ok(Step::Done),
        _ => Err(Error::HandshakeNotComplete),
    });
    (status.discard, step)
}

fn encode<Data>(mut record: EncodeTlsData<'_, Data>, buffer: &mut Vec<u8>) -> Result<(), Error> {
    let start = buffer.len();
    loop {
        match record.encode(&mut buffer[start..]) {
            Ok(_) => return Ok(()),
            Err(EncodeError::InsufficientSize(size)) => {
                buffer.resize(start + size.required_size, 0)
            }
            Err(error) => return Err(Error::General(error.to_string())),
        }
    }
}

/// Holds the traffic secrets, which rustls wipes as it replaces or drops them.
pub(super) struct KeySchedule(
    Either<KernelConnection<ClientConnectionData>, KernelConnection<ServerConnectionData>>,
);

impl KeySchedule {
    pub(super) fn is_client(&self) -> bool {
        matches!(self.0, Client(_))
    }

    pub(super) fn next_for_sending(&mut self) -> Result<Cipher, Error> {
        Cipher::new(for_both!(&mut self.0, side => side.update_tx_secret())?)
    }

    pub(super) fn next_for_receiving(&mut self) -> Result<Cipher, Error> {
        Cipher::new(for_both!(&mut self.0, side => side.update_rx_secret())?)
    }
}
