//! The responder's half of the handshake, from the program's decision on.

use std::time::Duration;

use pageferry_iwarp::setup::{Invitation, Offer, Reply, Verdict};
use pageferry_iwarp::{Control, VERSION, Violation};

use super::handshake::Handshake;
use super::port::Caller;
use super::socket::keep_alive;
use super::terms::{self, claim_lanes, greeting, milliseconds};
use crate::backend::{self, LocalEnd};
use crate::greeting::check_private_data;
use crate::soft::binding::{Binding, Connection};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::link::Parts;
use crate::soft::qemu;
use crate::soft::quirks::SIW_READS_OUR_REPLY;
use crate::soft::shared::{MAX_PRIVATE_DATA, random};
use crate::{ConnectionEvent, Greeting, Result};

impl backend::Caller for Caller {
    fn accept(self: Box<Self>, end: LocalEnd) -> Result<Box<dyn backend::Connection>> {
        let device = self.port.device().clone();
        let qemu = qemu::Peer::recognise(&device.config, &self.request.terms, self.peer_addr, true);
        let attempt = Binding::of(end.queue_pair, &device)?.begin(qemu, end.handler)?;
        let connection = Connection(attempt.clone(), self.local_addr);
        let handshake = Handshake::new(&attempt.task, &device);
        attempt.task.clone().start(async move {
            let mut established = false;
            let report = |greeting| {
                established = true;
                (attempt.handler)(ConnectionEvent::Established(greeting));
            };
            let parts = self.answer(&handshake, &end.greeting, report).await;
            if let Err(fault) = parts.and_then(|parts| attempt.start_link(parts, None)) {
                attempt.fail(fault, established);
            }
        });
        Ok(Box::new(connection))
    }

    fn reject(mut self: Box<Self>, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, MAX_PRIVATE_DATA)?;
        self.refuse(private_data);
        Ok(())
    }
}

impl Caller {
    /// Calls `established` before the peer can know it, so that a second connection of the peer's
    /// cannot reach the program first.
    pub(super) async fn answer(
        mut self,
        handshake: &Handshake,
        params: &Greeting,
        established: impl FnOnce(Greeting),
    ) -> Outcome<Parts> {
        let config = &handshake.device.config;
        let first = self.stream.take().expect("a caller is answered once");
        handshake.watch(&first)?;
        let theirs = Greeting { private_data: Vec::new(), ..greeting(&self.request.terms) };
        let Greeting { ref private_data, responder_resources: served, initiator_depth } = *params;
        let terms = self.request.terms.answer(config.crc, served, initiator_depth, private_data);
        let (crc, offer) = (terms.crc, self.request.offer);
        let extended = offer != Offer::None && config.extensions;
        let max_reads = theirs.initiator_depth.min(initiator_depth);
        let mut parts = terms::parts(config, false, crc, extended, max_reads);

        if extended {
            let (most, share) = claim_lanes(config, crc, offer == Offer::Version1);
            let invitation = Invitation {
                version: VERSION,
                lanes: most,
                secret: random().map_err(Fault::socket)?,
            };
            let invited = self.port.invite(&invitation, &handshake.task);
            handshake
                .send(&first, &Reply { terms, verdict: Verdict::Extended(invitation) }.encode())
                .await?;
            let (lanes, stall_ms) = match handshake.hear(&first, &mut parts.inbound).await? {
                Control::Hello { version: version @ 1..=VERSION, lanes, stall_ms }
                    if lanes <= most =>
                {
                    (parts.terms.version, parts.terms.lanes, parts.secret) =
                        (version, lanes.into(), invitation.secret);
                    (lanes, stall_ms)
                }
                _ => return Err(Violation::Version.into()),
            };
            parts.peer_timeout = Duration::from_millis(stall_ms.into());
            parts.lanes_share = share.filter(|_| lanes > 0);
            parts.streams = handshake
                .until(|| match invited.take(lanes) {
                    None if handshake.task.saw_hangup() => Err(Fault::cut_short()),
                    joined => Ok(joined),
                })
                .await?;
            // The program may now close the port and bind it again.
            drop((invited, self));
            established(theirs);
            let welcome = Control::Welcome { stall_ms: milliseconds(config.patience()) };
            handshake.say(&first, &mut parts.outbound, welcome).await?;
        } else {
            let announces_ready = terms.enhanced.is_some_and(|enhanced| enhanced.ready.is_some());
            keep_alive(&first, config.patience())?;
            drop(self);
            established(theirs);
            handshake.send(&first, &Reply { terms, verdict: Verdict::Standard }.encode()).await?;
            let limit = if announces_ready { config.patience() } else { SIW_READS_OUR_REPLY };
            handshake.pause(&first, limit).await?;
        }
        parts.streams.insert(0, handshake.release(first)?);
        Ok(parts)
    }
}
