//! The responder's half of the handshake, from the program's decision on.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use pageferry_iwarp::setup::{Invitation, Reply, Request, Verdict};
use pageferry_iwarp::{Control, Inbound, Outbound, VERSION, Violation};

use super::port::OpenPort;
use super::talk::Talk;
use super::{Connection, Wishes, begin, claim_lanes, conclude, greeting, keep_alive, milliseconds};
use crate::backend::{self, Handler};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::link::{Parts, Terms};
use crate::soft::stream::Stream;
use crate::soft::tally::Share;
use crate::soft::{MAX_READS, random};
use crate::{ConnectParams, ConnectionEvent, Error, Greeting, Result};

/// The kernel's siw drops a connection if a frame arrives before it has read our reply, and it
/// never says when it has. So we let it speak first, or wait this long.
const SIW_READS_REPLY: Duration = Duration::from_millis(200);

/// A peer whose request has arrived.
pub(super) struct Caller {
    /// Taken by the answer.
    pub(super) stream: Option<Stream>,
    pub(super) request: Request,
    pub(super) local_addr: SocketAddr,
    pub(super) peer_addr: SocketAddr,
    /// Its lanes need the port, even if the program stops listening.
    pub(super) port: Arc<OpenPort>,
    pub(super) _share: Share,
}

impl backend::Caller for Caller {
    fn accept(
        self: Box<Self>,
        queue_pair: Arc<dyn backend::QueuePair>,
        params: &ConnectParams<'_>,
        handler: Handler<ConnectionEvent>,
    ) -> Result<Box<dyn backend::Connection>> {
        let device = self.port.device().clone();
        let (task, owner) = begin(&device, queue_pair, handler)?;
        let connection = Connection::new(&owner, self.local_addr);
        let (talk, wishes) = (Talk::new(&task, &device), Wishes::from(params));
        task.start(async move {
            let mut established = false;
            let report = |greeting| {
                established = true;
                (owner.handler)(ConnectionEvent::Established(greeting));
            };
            let parts = self.answer(&talk, &wishes, report).await;
            conclude(owner, established, parts.map(|parts| (parts, None)));
        });
        Ok(Box::new(connection))
    }

    fn reject(mut self: Box<Self>, private_data: &[u8]) -> Result<()> {
        Error::check_limit(
            "the private data's length",
            private_data.len() as u64,
            crate::soft::MAX_PRIVATE_DATA.into(),
        )?;
        self.refuse(private_data);
        Ok(())
    }
}

impl Caller {
    fn refuse(&mut self, private_data: &[u8]) {
        let Some(stream) = self.stream.take() else { return };
        let terms = self.request.terms.answer(false, MAX_READS, MAX_READS, private_data);
        // A new socket has room for it; and if the peer has gone, there is nobody to tell.
        let _ =
            stream.send(&[Reply { terms, verdict: Verdict::Rejected }.encode().as_slice().into()]);
    }

    /// Calls `established` before the peer can know it: QEMU connects its return path at once,
    /// and the destination must see the two connections in order.
    pub(super) async fn answer(
        mut self,
        talk: &Talk,
        wishes: &Wishes,
        established: impl FnOnce(Greeting),
    ) -> Outcome<Parts> {
        let config = &talk.device.config;
        let first = self.stream.take().expect("a caller is answered once");
        talk.watch(&first)?;
        let theirs = Greeting { private_data: Vec::new(), ..greeting(&self.request.terms) };
        let Wishes { private_data, responder_resources, initiator_depth } = wishes;
        let terms = self.request.terms.answer(
            config.crc,
            *responder_resources,
            *initiator_depth,
            private_data,
        );
        let (crc, extended) = (terms.crc, self.request.offer && config.extensions);
        let mut parts = Parts {
            terms: Terms {
                extended,
                confirms_writes: false,
                max_reads: theirs.initiator_depth.min(*initiator_depth),
                peer_timeout: config.patience(),
            },
            streams: Vec::new(),
            inbound: Inbound::new(crc, extended),
            outbound: Outbound::new(crc),
            lanes_share: None,
        };

        if extended {
            let (most, share) = claim_lanes(&talk.device, crc);
            let invitation = Invitation {
                version: VERSION,
                lanes: most,
                secret: random().map_err(Fault::socket)?,
            };
            let invited = self.port.invite(&invitation, &talk.task);
            talk.send(&first, &Reply { terms, verdict: Verdict::Extended(invitation) }.encode())
                .await?;
            let (lanes, stall_ms) = match talk.hear(&first, &mut parts.inbound).await? {
                Control::Hello { version: 1..=VERSION, lanes, stall_ms } if lanes <= most => {
                    (lanes, stall_ms)
                }
                _ => return Err(Violation::Version.into()),
            };
            parts.terms.peer_timeout = Duration::from_millis(stall_ms.into());
            parts.lanes_share = share.filter(|_| lanes > 0);
            parts.streams = talk
                .until(|| match invited.take(lanes) {
                    None if talk.task.saw_hangup() => Err(Fault::cut_short()),
                    joined => Ok(joined),
                })
                .await?;
            // The program may now close the port and bind it again.
            drop((invited, self));
            established(theirs);
            let welcome = Control::Welcome { stall_ms: milliseconds(config.patience()) };
            talk.say(&first, &mut parts.outbound, welcome).await?;
        } else {
            let announces_ready = terms.enhanced.is_some_and(|enhanced| enhanced.ready.is_some());
            keep_alive(&first, config.patience())?;
            drop(self);
            established(theirs);
            talk.send(&first, &Reply { terms, verdict: Verdict::Standard }.encode()).await?;
            talk.pause(&first, if announces_ready { config.patience() } else { SIW_READS_REPLY })
                .await?;
        }
        parts.streams.insert(0, talk.release(first)?);
        Ok(parts)
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.refuse(&[]);
    }
}
