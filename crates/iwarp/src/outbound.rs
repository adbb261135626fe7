//! Turns messages into frames.

use zerocopy::IntoBytes;

use crate::frame::{
    CRC_LEN, DDP_VERSION, LAST, MAX_PAYLOAD, Prefix, QUEUES, RDMAP_VERSION, TAGGED, Tagged,
    Untagged, crc, opcode, pad_len,
};
use crate::{Control, Destination, Message, Segment};

/// The sending half of a stream: it numbers messages and frames them.
#[derive(Debug)]
pub struct Outbound {
    crc: bool,
    sequences: [u32; QUEUES],
    /// The ticket that the peer will take the next request to have.
    ticket: u64,
}

/// A frame whose header is written. Its payload comes next, and then [`close`](Self::close).
#[must_use]
#[derive(Debug)]
pub struct OpenFrame {
    crc_from: Option<usize>,
    payload_len: usize,
}

impl Outbound {
    /// A stream on which nothing has been sent.
    pub fn new(crc: bool) -> Self {
        Self { crc, sequences: [1; QUEUES], ticket: 0 }
    }

    /// Whether frames have a CRC. If so, their payload must be appended to the same buffer.
    pub fn has_crc(&self) -> bool {
        self.crc
    }

    /// Gives the next request `ticket`, with a fence if the lanes have taken some in between.
    pub fn take_turn(&mut self, out: &mut Vec<u8>, ticket: u64) {
        if ticket != self.ticket {
            self.message(out, &Message::Control(Control::Fence { ticket }));
            self.ticket = ticket;
        }
    }

    /// Appends a whole message.
    pub fn message(&mut self, out: &mut Vec<u8>, message: &Message) {
        self.ticket += u64::from(message.takes_turn());
        message.encode(|opcode, body| {
            let frame = self.untagged(out, opcode, 0, body.len(), true);
            out.extend_from_slice(body);
            frame.close(out);
        });
    }

    /// Appends the header of a segment.
    ///
    /// # Panics
    /// If it is longer than [`MAX_PAYLOAD`], or lies 4 GiB or more into a Send.
    pub fn segment(&mut self, out: &mut Vec<u8>, segment: Segment) -> OpenFrame {
        let Segment { destination, len, last } = segment;
        assert!(len <= MAX_PAYLOAD);
        self.ticket += u64::from(last && !matches!(destination, Destination::Response(_)));
        let (opcode, place) = match destination {
            Destination::Write(place) => (opcode::WRITE, place),
            Destination::Response(place) => (opcode::READ_RESPONSE, place),
            Destination::Receive { offset, solicited, immediate } => {
                if let (0, Some(value)) = (offset, immediate) {
                    self.message(out, &Message::Control(Control::SendImmediate(value)));
                }
                let opcode = if solicited { opcode::SEND_SOLICITED } else { opcode::SEND };
                let offset = u32::try_from(offset).expect("a Send is under 4 GiB");
                return self.untagged(out, opcode, offset, len, last);
            }
        };
        self.header(out, TAGGED, opcode, Tagged::from(place).as_bytes(), len, last)
    }

    fn untagged(
        &mut self,
        out: &mut Vec<u8>,
        opcode: u8,
        offset: u32,
        len: usize,
        last: bool,
    ) -> OpenFrame {
        let queue = opcode::queue(opcode).expect("an untagged opcode");
        let sequence = &mut self.sequences[usize::from(queue)];
        let fields = Untagged {
            invalidate: 0.into(),
            queue: u32::from(queue).into(),
            sequence: (*sequence).into(),
            offset: offset.into(),
        };
        *sequence = sequence.wrapping_add(last.into());
        self.header(out, 0, opcode, fields.as_bytes(), len, last)
    }

    fn header(
        &self,
        out: &mut Vec<u8>,
        tagged: u8,
        opcode: u8,
        fields: &[u8],
        payload_len: usize,
        last: bool,
    ) -> OpenFrame {
        let frame = OpenFrame { crc_from: self.crc.then_some(out.len()), payload_len };
        let prefix = Prefix {
            len: u16::try_from(2 + fields.len() + payload_len).expect("within MAX_PAYLOAD").into(),
            ddp: tagged | if last { LAST } else { 0 } | DDP_VERSION,
            rdmap: RDMAP_VERSION | opcode,
        };
        out.extend_from_slice(prefix.as_bytes());
        out.extend_from_slice(fields);
        frame
    }
}

impl OpenFrame {
    /// Appends the padding and the CRC field.
    pub fn close(self, out: &mut Vec<u8>) {
        out.resize(out.len() + pad_len(self.payload_len), 0);
        let sum = self.crc_from.map_or([0; CRC_LEN], |start| crc(&out[start..]));
        out.extend_from_slice(&sum);
    }
}
