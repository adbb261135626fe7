//! Our guest: a few dozen x86 instructions in place of the firmware, which write to memory at a steady rate.
//!
//! A timer ticks 256 times a second. On each tick the guest makes some writes, numbered from 1, and stores
//! [`Guest::bytes_of_write`] at [`Guest::address_of_write`]. So the host can tell exactly what the guest may have changed.

/// The unit in which an x86 guest dirties memory, whatever the host's page size.
pub const PAGE: u64 = 4096;
/// The page that holds the count of ticks, then the number of the last write, and the stack.
pub const STATE_PAGE: u64 = 0x1000;
/// Where the memory that the guest writes to begins; below it lies the PC's legacy area.
pub const WORKING_SET_START: u64 = 1 << 20;
/// The guest runs in 32-bit mode, and a large PC has a hole at 3 GiB.
pub const LARGEST_WORKING_SET: u64 = (3 << 30) - WORKING_SET_START;

/// How often the guest makes some writes.
pub const TICKS_PER_SECOND: u64 = 256;
/// The firmware ends at 4 GiB, so offset 0 is address 0xffff_0000.
const ROM_SIZE: usize = 64 << 10;
const PARAMETERS: usize = 0x130;
/// Each word of a write is the one before it times this, so that a long write hardly compresses.
const FACTOR: u32 = 0x9e37_79b1;
/// Undoes a multiplication by [`FACTOR`].
const INVERSE_FACTOR: u32 = 0x0e8b_2f51;

/// Offsets in the firmware, and what lies there.
#[rustfmt::skip]
const LISTING: &[(usize, &[&[u8]])] = &[
    (0xfff0, &[b"\xe9\x0d\x00"]),                     // reset: jmp 0
    // 16-bit: enter protected mode.
    (0x00, &[
        b"\x2e\x66\x0f\x01\x16\x20\x01",              // lgdt cs:[0x120]
        b"\x2e\x66\x0f\x01\x1e\x28\x01",              // lidt cs:[0x128]
        b"\x0f\x20\xc0",                              // mov eax, cr0
        b"\x0c\x01",                                  // or al, 1
        b"\x0f\x22\xc0",                              // mov cr0, eax
        b"\x66\xea\x40\x00\xff\xff\x08\x00",          // jmp 8:0xffff0040
    ]),
    // 32-bit: start the local APIC's timer, which counts nanoseconds in QEMU, and sleep.
    (0x40, &[
        b"\xb8\x10\x00\x00\x00",                      // mov eax, 16
        b"\x8e\xd8",                                  // mov ds, eax
        b"\x8e\xd0",                                  // mov ss, eax
        b"\xc7\x05\xf0\x00\xe0\xfe\xff\x01\x00\x00",  // mov [0xfee000f0], 0x1ff    ; enable
        b"\xc7\x05\xe0\x03\xe0\xfe\x0b\x00\x00\x00",  // mov [0xfee003e0], 0xb      ; divide by 1
        b"\xc7\x05\x20\x03\xe0\xfe\x20\x00\x02\x00",  // mov [0xfee00320], 0x20020  ; periodic, vector 32
        b"\xc7\x05\x80\x03\xe0\xfe\xca\x9a\x3b\x00",  // mov [0xfee00380], 3906250
        b"\x31\xf6",                                  // xor esi, esi               ; the last write's number
        b"\xbc\x00\x20\x00\x00",                      // mov esp, 0x2000
        b"\xfb\xf4",                                  // sti; hlt
    ]),
    // Each tick. Before QEMU 9 the emulator can miss a write to a page that is in its TLB, hence each invlpg.
    (0x80, &[
        b"\x8b\x0d\x30\x01\xff\xff",                  // mov ecx, [writes per tick]
        b"\xe3\x45",                                  // jecxz done
        b"\x46",                                      // next: inc esi
        b"\x89\xf0",                                  // mov eax, esi
        b"\x31\xd2",                                  // xor edx, edx
        b"\xf7\x35\x34\x01\xff\xff",                  // div [pages]
        b"\x23\x05\x40\x01\xff\xff",                  // and eax, [last start]
        b"\x8d\x3c\x85\x00\x00\x10\x00",              // lea edi, [eax*4 + WORKING_SET_START]
        b"\xa1\x38\x01\xff\xff",                      // mov eax, [stride]
        b"\xf7\xe2",                                  // mul edx
        b"\xf7\x35\x34\x01\xff\xff",                  // div [pages]
        b"\xc1\xe2\x0c",                              // shl edx, 12
        b"\x01\xd7",                                  // add edi, edx
        b"\x0f\x01\x3f",                              // invlpg [edi]
        b"\x8b\x1d\x3c\x01\xff\xff",                  // mov ebx, [words]
        b"\x89\xf0",                                  // mov eax, esi
        b"\x89\x07",                                  // store: mov [edi], eax
        b"\x83\xc7\x04",                              // add edi, 4
        b"\x69\xc0\xb1\x79\x37\x9e",                  // imul eax, eax, FACTOR
        b"\x4b",                                      // dec ebx
        b"\x75\xf2",                                  // jnz store
        b"\xe2\xbb",                                  // loop next
        b"\x0f\x01\x3d\x00\x10\x00\x00",              // done: invlpg [STATE_PAGE]
        b"\x89\x35\x04\x10\x00\x00",                  // mov [STATE_PAGE + 4], esi
        b"\x0f\x01\x3d\x00\x10\x00\x00",              // invlpg [STATE_PAGE]
        b"\xff\x05\x00\x10\x00\x00",                  // inc [STATE_PAGE]
        b"\xc7\x05\xb0\x00\xe0\xfe\x00\x00\x00\x00",  // mov [0xfee000b0], 0        ; end of interrupt
        b"\xbc\x00\x20\x00\x00",                      // mov esp, 0x2000
        b"\x31\xc0",                                  // xor eax, eax               ; the same flags every time
        b"\xfb\xf4",                                  // sti; hlt
    ]),
    (0x108, &[
        b"\xff\xff\x00\x00\x00\x9b\xcf\x00",          // segment 8: flat code
        b"\xff\xff\x00\x00\x00\x93\xcf\x00",          // segment 16: flat data
        b"\x80\x00\x08\x00\x00\x8e\xff\xff",          // gate of vector 32: 8:0xffff0080
        b"\x17\x00\x00\x01\xff\xff\x00\x00",          // the GDT is at 0xffff0100
        b"\x07\x01\x18\x00\xff\xff\x00\x00",          // the IDT is 32 gates before that gate
    ]),
];

/// The order in which the guest visits the pages of its working set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pattern {
    /// Single pages, far apart
    Scattered,
    /// One page after the other, which leaves long runs
    Sequential,
}

/// How busy the guest is.
#[derive(Clone, Copy, Debug)]
pub struct Guest {
    /// Also how far the writes may be ahead of the number in the state page.
    pub writes_per_tick: u32,
    pages: u32,
    /// The distance in pages from one write to the next.
    stride: u32,
    /// The length of each write in words of 32 bits: a power of two, up to a page.
    words: u32,
}

impl Guest {
    /// A guest that dirties pages at about `bytes_per_second`, within `working_set` bytes. It rewrites
    /// `write_len` bytes of each, rounded up to a power of two from 4 to a page.
    pub fn new(bytes_per_second: u64, working_set: u64, pattern: Pattern, write_len: u64) -> Self {
        let narrow = |count| u32::try_from(count).unwrap_or(u32::MAX);
        Self {
            writes_per_tick: narrow(bytes_per_second.div_ceil(PAGE * TICKS_PER_SECOND)),
            pages: narrow(working_set.clamp(PAGE, LARGEST_WORKING_SET) / PAGE),
            stride: match pattern {
                // A prime above any count of pages shuffles them.
                Pattern::Scattered => 0x9e37_79b1,
                Pattern::Sequential => 1,
            },
            words: narrow(write_len.clamp(4, PAGE).next_power_of_two() / 4),
        }
    }

    /// The image for QEMU's `-bios`.
    pub fn firmware(&self) -> Vec<u8> {
        let mut rom = vec![0; ROM_SIZE];
        let parameters =
            [self.writes_per_tick, self.pages, self.stride, self.words, self.last_start()]
                .map(u32::to_le_bytes)
                .concat();
        let parts = LISTING.iter().map(|(offset, lines)| (*offset, lines.concat()));
        for (offset, bytes) in parts.chain([(PARAMETERS, parameters)]) {
            rom[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        rom
    }

    /// Where write `number` begins.
    pub fn address_of_write(&self, number: u32) -> u64 {
        let (lap, step) = (u64::from(number / self.pages), u64::from(number % self.pages));
        WORKING_SET_START
            + step * u64::from(self.stride) % u64::from(self.pages) * PAGE
            + (lap & u64::from(self.last_start())) * 4
    }

    /// The last word of a page at which a write begins, as a mask. Single words move on with each visit, so that
    /// a lost one shows. Longer writes stay in place, or a few visits would change the whole page.
    fn last_start(&self) -> u32 {
        if self.words == 1 { 1023 } else { 0 }
    }

    /// What write `number` stores. Its first word is its number.
    pub fn bytes_of_write(&self, number: u32) -> impl Iterator<Item = u8> {
        (0..self.words)
            .flat_map(move |index| number.wrapping_mul(FACTOR.wrapping_pow(index)).to_le_bytes())
    }

    /// The number of the write that stores `word` at `address`, if there is one.
    pub fn write_of(&self, address: u64, word: u32) -> Option<u32> {
        let index = u32::try_from(address / 4 % u64::from(self.words)).ok()?;
        let number = word.wrapping_mul(INVERSE_FACTOR.wrapping_pow(index));
        (self.address_of_write(number) + 4 * u64::from(index) == address).then_some(number)
    }
}
