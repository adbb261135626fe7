//! Follows QEMU's migration stream far enough to tell which page it has reached.
//!
//! What is read here only decides the relay's timing. No byte of the stream depends on it.

/// Streams of targets with another page size are not understood.
pub(super) const PAGE: u64 = 4096;
/// Every multifd packet has room for the offsets of 512 KiB of pages, even one that says otherwise.
const PACKET_PAGES: usize = 128;

const MAIN_MAGIC: [u8; 4] = *b"QEVM";
const MULTIFD_MAGIC: [u8; 4] = [0x11, 0x22, 0x33, 0x44];
const MULTIFD_GREETING_LEN: usize = 64;

// The first byte of each part of the main stream.
const SECTION_START: u8 = 1;
const SECTION_PART: u8 = 2;
const SECTION_END: u8 = 3;
const COMMAND: u8 = 8;
const FOOTER: u8 = 0x7e;
const POSTCOPY_ADVISE: u8 = 3;
/// Ping, discard and package begin postcopy. The last is "switchover start".
const SWITCHOVER_COMMANDS: [u8; 4] = [2, 6, 7, 11];
/// The name, instance and version of the section that has the guest's memory.
const RAM_SECTION: &[u8] = b"\x03ram\0\0\0\0\0\0\0\x04";

// The low bits of a record of that section. The rest is the page's offset in its block.
const FLAGS: u64 = 0x3ff;
const ZERO: u64 = 0x02;
const TOTAL_SIZE: u64 = 0x04;
const WHOLE: u64 = 0x08;
const END_OF_SECTION: u64 = 0x10;
const SAME_BLOCK: u64 = 0x20;
const XBZRLE: u64 = 0x40;
const MULTIFD_FLUSH: u64 = 0x200;

/// What a stream has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight<'a> {
    /// It is a migration's main stream.
    Main,
    /// It is one of a migration's multifd channels.
    Channel,
    /// The migration may turn to postcopy.
    Postcopy,
    /// The guest's next block of memory, in the order in which QEMU goes through them.
    Listed {
        /// Its name.
        name: &'a [u8],
        /// Its length in bytes.
        len: u64,
    },
    /// QEMU starts to send dirty pages, for 50 ms or until there are none.
    Iteration,
    /// The pages that follow are of the block with this name.
    Block(&'a [u8]),
    /// The page at this offset.
    Page(u64),
    /// QEMU has paused the guest. Nothing more is read.
    Switchover,
    /// QEMU has sent something unknown. Nothing more is read.
    Lost,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Magic,
    /// Before the RAM section's start.
    Header,
    /// In its list of blocks, which lacks this many bytes of memory.
    List(u64),
    /// Outside the RAM section. Other sections have no length, so the next one is searched for.
    Outside,
    Records,
    Packets,
    Done,
}

/// Reads one direction of one connection, in pieces of any length.
#[derive(Debug, Default)]
pub struct Reader {
    state: State,
    ram_section_id: [u8; 4],
    /// The start of something that is not complete.
    pending: Vec<u8>,
    /// Bytes to come that are of no interest, such as a page's content.
    unwanted: usize,
}

impl Reader {
    /// Passes over as many of the next `available` bytes as it need not see, and returns how many.
    pub fn skip(&mut self, available: usize) -> usize {
        if matches!(self.state, State::Done) {
            return available;
        }
        let len = self.unwanted.min(available);
        self.unwanted -= len;
        len
    }

    /// Takes the next bytes.
    pub fn read(&mut self, bytes: &[u8], mut see: impl FnMut(Sight<'_>)) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend(&bytes[self.skip(bytes.len())..]);
        let mut rest = pending.as_slice();
        while let Some(len) = self.step(rest, &mut see) {
            self.unwanted = len;
            rest = &rest[self.skip(rest.len())..];
        }
        pending.drain(..pending.len() - rest.len());
        self.pending = pending;
    }

    /// Reads the thing at the start of `bytes`, and returns its length. `None` if it needs more.
    fn step(&mut self, bytes: &[u8], see: &mut impl FnMut(Sight<'_>)) -> Option<usize> {
        match self.state {
            State::Magic => {
                let (state, sight, len) = match *bytes.first_chunk()? {
                    MAIN_MAGIC => (State::Header, Some(Sight::Main), MAIN_MAGIC.len()),
                    MULTIFD_MAGIC => (State::Packets, Some(Sight::Channel), MULTIFD_GREETING_LEN),
                    _ => (State::Done, None, 0),
                };
                sight.map(see);
                self.enter(state, len)
            }
            State::Header => self.header(bytes, see),
            State::List(unlisted) => self.list_entry(bytes, unlisted, see),
            State::Outside => self.outside(bytes, see),
            State::Records => self.record(bytes, see),
            State::Packets => self.packet(bytes, see),
            State::Done => None,
        }
    }

    fn enter(&mut self, state: State, len: usize) -> Option<usize> {
        self.state = state;
        Some(len)
    }

    fn end(&mut self, sight: Sight<'_>, see: &mut impl FnMut(Sight<'_>)) -> Option<usize> {
        see(sight);
        self.enter(State::Done, 0)
    }

    fn header(&mut self, bytes: &[u8], see: &mut impl FnMut(Sight<'_>)) -> Option<usize> {
        let (&[kind, a, b, c, d], rest) = bytes.split_first_chunk()?;
        let (section, rest) = rest.split_at_checked(RAM_SECTION.len())?;
        let total = u64::from_be_bytes(*rest.first_chunk()?);
        if kind == SECTION_START && section == RAM_SECTION && total & FLAGS == TOTAL_SIZE {
            self.ram_section_id = [a, b, c, d];
            return self.enter(State::List(total & !FLAGS), bytes.len() - rest.len() + 8);
        }
        if matches!([kind, a, b, c, d], [COMMAND, 0, POSTCOPY_ADVISE, 0, 0 | 16]) {
            see(Sight::Postcopy);
        }
        Some(1)
    }

    fn list_entry(
        &mut self,
        bytes: &[u8],
        unlisted: u64,
        see: &mut impl FnMut(Sight<'_>),
    ) -> Option<usize> {
        let (name, rest) = counted(bytes)?;
        // Some capabilities add a page size or an address to an entry. Their first byte is zero.
        if name.is_empty() {
            return Some(8);
        }
        let len = u64::from_be_bytes(*rest.first_chunk()?);
        let Some(unlisted) = unlisted.checked_sub(len) else { return self.end(Sight::Lost, see) };
        see(Sight::Listed { name, len });
        let next = if unlisted == 0 { State::Outside } else { State::List(unlisted) };
        self.enter(next, 1 + name.len() + 8)
    }

    fn outside(&mut self, bytes: &[u8], see: &mut impl FnMut(Sight<'_>)) -> Option<usize> {
        let &[FOOTER, 0, 0, _, _, kind, ref id @ ..] = bytes.first_chunk::<10>()? else {
            return Some(1 + bytes[1..].iter().take_while(|&&byte| byte != FOOTER).count());
        };
        match kind {
            SECTION_PART if *id == self.ram_section_id => {
                see(Sight::Iteration);
                self.enter(State::Records, 10)
            }
            SECTION_END if *id == self.ram_section_id => self.end(Sight::Switchover, see),
            COMMAND if id[0] == 0 && SWITCHOVER_COMMANDS.contains(&id[1]) => {
                self.end(Sight::Switchover, see)
            }
            _ => Some(1),
        }
    }

    fn record(&mut self, bytes: &[u8], see: &mut impl FnMut(Sight<'_>)) -> Option<usize> {
        let (word, rest) = bytes.split_first_chunk()?;
        let word = u64::from_be_bytes(*word);
        let kind = match word & FLAGS & !SAME_BLOCK {
            END_OF_SECTION => return self.enter(State::Outside, 8),
            MULTIFD_FLUSH => return Some(8),
            kind @ (ZERO | WHOLE | XBZRLE) if (word & !FLAGS).is_multiple_of(PAGE) => kind,
            _ => return self.end(Sight::Lost, see),
        };
        let (block, rest) = match word & SAME_BLOCK {
            0 => counted(rest).map(|(name, rest)| (Some(name), rest))?,
            _ => (None, rest),
        };
        let content_len = match kind {
            ZERO => 1,
            WHOLE => 4096,
            _ => 3 + usize::from(u16::from_be_bytes(*rest.get(1..)?.first_chunk()?)),
        };
        block.map(Sight::Block).into_iter().chain([Sight::Page(word & !FLAGS)]).for_each(see);
        Some(bytes.len() - rest.len() + content_len)
    }

    fn packet(&mut self, bytes: &[u8], see: &mut impl FnMut(Sight<'_>)) -> Option<usize> {
        /// Such a packet is sent only while the guest is paused.
        const DEVICE_STATE: usize = 1 << 6;
        let (head, rest) = bytes.split_first_chunk::<64>()?;
        let words = head.as_chunks().0;
        let [flags, slots, whole_pages, content_len, zero_pages] =
            [2, 3, 4, 5, 8].map(|index| u32::from_be_bytes(words[index]) as usize);
        if words[0] == MULTIFD_MAGIC && flags & DEVICE_STATE != 0 {
            return self.end(Sight::Switchover, see);
        }
        if words[0] != MULTIFD_MAGIC || ![0, PACKET_PAGES].contains(&slots) {
            return self.end(Sight::Lost, see);
        }
        let (name, rest) = rest.split_first_chunk::<256>()?;
        let (offsets, rest) = rest.split_at_checked(8 * PACKET_PAGES)?;
        let offsets = offsets.as_chunks().0.iter().take(whole_pages.saturating_add(zero_pages));
        if let Some(&last) = offsets.max() {
            see(Sight::Block(name.split(|&byte| byte == 0).next()?));
            see(Sight::Page(u64::from_be_bytes(last)));
        }
        // Older QEMUs leave the last length in a packet that has no pages.
        Some((bytes.len() - rest.len()).saturating_add(content_len * whole_pages.min(1)))
    }
}

/// A text behind its length, and what follows it.
fn counted(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&len, rest) = bytes.split_first()?;
    rest.split_at_checked(len.into())
}

/// Whether `return_path`, the start of what a destination says to its source, permits the switchover.
pub fn has_switchover_ack(mut return_path: &[u8]) -> bool {
    const SWITCHOVER_ACK: [u8; 2] = [0, 7];
    while let Some((&[a, b, c, d], rest)) = return_path.split_first_chunk() {
        if [a, b] == SWITCHOVER_ACK {
            return true;
        }
        return_path = rest.get(u16::from_be_bytes([c, d]).into()..).unwrap_or_default();
    }
    false
}
