//! What the peer of a chunked transfer, of the migration engine or of a relay says.

use pageferry_migrate::vm_memory::GuestAddress;
use pageferry_migrate::{GuestRange, Message};
use pageferry_relay::wire::{Answer, Hello, Notice, PIECE_LEN, Purpose, Ring, Verdict};
use pageferry_relay::{Ports, Refusal};
use pageferry_verbs::chunked::{Chunk, Offer, Record, Terms};
use pageferry_verbs::{DeviceAddr, RemoteAddr, RemoteKey};

use super::{Parser, qemu_stream};

pub(super) const PARSERS: &[Parser] = &[
    Parser { check: record, seeds: records },
    Parser { check: message, seeds: messages },
    Parser { check: hello, seeds: hellos },
    Parser { check: answer, seeds: answers },
    Parser { check: notice, seeds: notices },
    Parser { check: qemu_stream::check, seeds: qemu_stream::seeds },
];

fn encode(record: &Record<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    record.append_to(&mut bytes);
    bytes
}

fn record(bytes: &[u8]) -> Option<()> {
    let (record, rest) = Record::parse(bytes).ok()?;
    let again = encode(&record);
    assert_eq!(again.len() + rest.len(), bytes.len());
    assert_eq!(Record::parse(&again).unwrap(), (record.clone(), &[][..]));
    assert!(Record::parse(&again[..again.len() - 1]).is_err());
    if let Record::Offer(peers) = record {
        let own = Offer { lens: peers.lens.clone(), ..offer() };
        let terms = Terms::agree(&own, &peers).ok();
        assert_eq!(terms, Terms::agree(&peers, &own).ok());
        if let Some(Terms { chunk_len, slots, .. }) = terms {
            assert!(chunk_len.is_power_of_two() && chunk_len as u64 <= own.max_region_len);
            assert!((1..=own.max_regions).contains(&(slots as u64)));
            let all = own.lens.iter().map(|&len| len as u128).sum::<u128>();
            let pinned = all.min(slots as u128 * chunk_len as u128);
            assert!(pinned <= own.budget.min(peers.budget).into(), "{pinned} bytes may be pinned");
        }
    }
    Some(())
}

fn offer() -> Offer {
    Offer {
        lens: vec![1 << 30, 4096],
        page_len: 2 << 20,
        max_region_len: 1 << 32,
        max_regions: 1 << 16,
        budget: 8 << 30,
        pin_all: false,
        lazy: true,
        zeroed: false,
    }
}

fn records() -> Vec<Vec<u8>> {
    let chunk = Chunk { part: 1, index: 2 };
    let records = [
        Record::Offer(offer()),
        Record::Register(chunk),
        Record::Grant(chunk, RemoteAddr { addr: DeviceAddr(1 << 40), key: RemoteKey(7) }),
        Record::Release(chunk),
        Record::Zero { part: 0, range: 4096..8192 },
        Record::Copy { part: 0, offset: 1, bytes: b"bytes" },
        Record::Sync,
        Record::Synced,
        Record::Note(b"note"),
    ];
    records.iter().map(encode).collect()
}

fn message(bytes: &[u8]) -> Option<()> {
    let message = Message::parse(bytes).ok()?;
    assert_eq!(message.to_bytes(), bytes);
    if let Message::Hello { layout, .. } = message {
        assert!(layout.iter().all(|range| range.start.0.checked_add(range.len as u64).is_some()));
    }
    Some(())
}

fn messages() -> Vec<Vec<u8>> {
    let layout = vec![GuestRange { start: GuestAddress(1 << 32), len: 4096 }; 2];
    let hello = Message::Hello { layout, description: b"vm" };
    [hello, Message::State(b"state"), Message::Commit].iter().map(Message::to_bytes).collect()
}

const RING: Ring =
    Ring { start: RemoteAddr { addr: DeviceAddr(1 << 40), key: RemoteKey(7) }, len: 4 << 20 };

fn check_ring(ring: Ring) {
    assert!(ring.len as usize >= 2 * PIECE_LEN && (ring.len as usize).is_multiple_of(PIECE_LEN));
}

fn hello(bytes: &[u8]) -> Option<()> {
    let hello = Hello::parse(bytes)?;
    assert_eq!(Hello::parse(&[hello.to_bytes(), vec![0; 30]].concat()), Some(hello));
    if let Purpose::Stream { ring, .. } | Purpose::Probe { ring } = hello.purpose {
        check_ring(ring);
    }
    Some(())
}

fn hellos() -> Vec<Vec<u8>> {
    let purposes = [
        Purpose::Stream { port: 49152, ring: RING },
        Purpose::Probe { ring: RING },
        Purpose::Other(3),
    ];
    purposes.map(|purpose| Hello { version: 1, purpose, stall_ms: 3000 }.to_bytes()).into()
}

fn answer(bytes: &[u8]) -> Option<()> {
    let answer = Answer::parse(bytes)?;
    assert_eq!(Answer::parse(&[answer.to_bytes(), vec![0; 30]].concat()), Some(answer));
    if let Verdict::Accepted(ring) = answer.verdict {
        check_ring(ring);
    }
    Some(())
}

fn answers() -> Vec<Vec<u8>> {
    let verdicts = [Verdict::Accepted(RING), Verdict::Refused(Refusal::Full)];
    let (ports, stall_ms, release) = (Ports::LIBVIRT, 3000, [0, 1, 0]);
    verdicts
        .map(|verdict| Answer { version: 1, ports, verdict, stall_ms, release }.to_bytes())
        .into()
}

fn notice(bytes: &[u8]) -> Option<()> {
    assert_eq!(Notice::parse(bytes)?.to_bytes(), bytes);
    Some(())
}

fn notices() -> Vec<Vec<u8>> {
    [Notice::Written(1 << 33), Notice::Finish].map(|notice| notice.to_bytes().into()).into()
}
