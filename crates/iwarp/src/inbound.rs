//! Turns a peer's bytes into frames, checking all that needs no knowledge of memory.

use zerocopy::FromBytes;

use crate::frame::{
    CRC_LEN, DDP_VERSION, LAST, Prefix, QUEUES, RDMAP_VERSION, TAGGED, Tagged, Untagged, crc,
    opcode, pad_len,
};
use crate::lane::MAX_TICKET;
use crate::message::WRONG_LEN;
use crate::{Control, Destination, Message, Parsed, Segment, Violation};

/// One frame from the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What it holds.
    pub content: Content,
    /// If it belongs to a request: it takes effect only after all lower tickets have.
    pub ticket: Option<u64>,
}

/// What a frame holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Only the header has been used. The payload follows, and then this many bytes to skip.
    Segment(Segment, usize),
    /// The whole frame has been used.
    Message(Message),
}

/// The receiving half of a stream.
#[derive(Debug)]
pub struct Inbound {
    crc: bool,
    extended: bool,
    sequences: [u32; QUEUES],
    /// Bytes so far of the Send that is arriving.
    send_offset: usize,
    send_immediate: Option<u32>,
    ticket: u64,
}

impl Inbound {
    /// A stream on which nothing has arrived. Only an `extended` one takes control messages.
    pub fn new(crc: bool, extended: bool) -> Self {
        Self {
            crc,
            extended,
            sequences: [1; QUEUES],
            send_offset: 0,
            send_immediate: None,
            ticket: 0,
        }
    }

    /// Parses the frame at the start of `bytes`. With CRCs on, it needs all of the frame and has
    /// verified it; otherwise a segment's payload can go from the socket straight to its place.
    pub fn parse(&mut self, bytes: &[u8]) -> Result<Parsed<Frame>, Violation> {
        let Ok((prefix, fields)) = Prefix::read_from_prefix(bytes) else {
            return Ok(Parsed::Need(size_of::<Prefix>()));
        };
        if prefix.ddp & 3 != DDP_VERSION || prefix.rdmap & 0xc0 != RDMAP_VERSION {
            return Err(Violation::Version);
        }
        let (tagged, last) = (prefix.ddp & TAGGED != 0, prefix.ddp & LAST != 0);
        let opcode = prefix.rdmap & 0xf;
        let header_len =
            size_of::<Prefix>() + if tagged { size_of::<Tagged>() } else { size_of::<Untagged>() };
        let len = (2 + usize::from(prefix.len.get())).checked_sub(header_len).ok_or(WRONG_LEN)?;
        let trailer = pad_len(len) + CRC_LEN;
        let frame_len = header_len + len + trailer;
        let is_message = !tagged && !matches!(opcode, opcode::SEND | opcode::SEND_SOLICITED);
        if is_message && (len > Message::MAX_LEN || !last) {
            return Err(WRONG_LEN);
        }
        let needed = if self.crc || is_message { frame_len } else { header_len };
        if bytes.len() < needed {
            return Ok(Parsed::Need(needed));
        }
        if self.crc {
            let (covered, sum) = bytes[..frame_len].split_at(frame_len - CRC_LEN);
            if crc(covered) != sum {
                return Err(Violation::Crc);
            }
        }

        let destination = if tagged {
            let place = Tagged::read_from_prefix(fields).map_err(|_| WRONG_LEN)?.0.into();
            match opcode {
                opcode::WRITE => Destination::Write(place),
                opcode::READ_RESPONSE => Destination::Response(place),
                _ => return Err(Violation::Opcode),
            }
        } else {
            let (fields, rest) = Untagged::read_from_prefix(fields).map_err(|_| WRONG_LEN)?;
            let offset = self.follow(opcode, &fields, len, last)?;
            if is_message {
                let frame = self.message(Message::decode(opcode, &rest[..len])?)?;
                return Ok(Parsed::Done(frame, frame_len));
            }
            let immediate = if last { self.send_immediate.take() } else { self.send_immediate };
            Destination::Receive { offset, solicited: opcode == opcode::SEND_SOLICITED, immediate }
        };
        let is_request = !matches!(destination, Destination::Response(_));
        let ticket = is_request.then(|| self.take_ticket(last));
        let content = Content::Segment(Segment { destination, len, last }, trailer);
        Ok(Parsed::Done(Frame { content, ticket }, header_len))
    }

    /// Checks that an untagged segment is the next of its queue, and returns its offset.
    fn follow(
        &mut self,
        opcode: u8,
        fields: &Untagged,
        len: usize,
        last: bool,
    ) -> Result<usize, Violation> {
        let queue = opcode::queue(opcode).ok_or(Violation::Opcode)?;
        // A Terminate is believed whatever its numbers: it is the peer's last word.
        if opcode == opcode::TERMINATE {
            return Ok(0);
        }
        if fields.queue.get() != u32::from(queue) {
            return Err(Violation::Queue);
        }
        let sequence = &mut self.sequences[usize::from(queue)];
        if fields.sequence.get() != *sequence {
            return Err(Violation::Sequence);
        }
        let offset = fields.offset.get() as usize;
        let is_send = matches!(opcode, opcode::SEND | opcode::SEND_SOLICITED);
        let expected = if queue == 0 { self.send_offset } else { 0 };
        if offset != expected || (offset != 0 && !is_send) {
            return Err(Violation::Offset);
        }
        *sequence = sequence.wrapping_add(last.into());
        if is_send {
            self.send_offset = if last { 0 } else { offset + len };
        }
        Ok(offset)
    }

    fn message(&mut self, message: Message) -> Result<Frame, Violation> {
        match message {
            Message::Control(_) if !self.extended => return Err(Violation::Opcode),
            Message::Control(Control::SendImmediate(value)) => self.send_immediate = Some(value),
            Message::Control(Control::Fence { ticket }) => {
                if !(self.ticket..=MAX_TICKET).contains(&ticket) {
                    return Err(Violation::Sequence);
                }
                self.ticket = ticket;
            }
            _ => {}
        }
        let ticket = message.takes_turn().then(|| self.take_ticket(true));
        Ok(Frame { content: Content::Message(message), ticket })
    }

    fn take_ticket(&mut self, last: bool) -> u64 {
        let ticket = self.ticket;
        self.ticket += u64::from(last);
        ticket
    }
}
