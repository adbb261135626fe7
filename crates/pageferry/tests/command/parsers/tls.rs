//! TLS records behind the handshake. Encryption is left out, as no mutation would get past it.

#[path = "../../../../verbs/src/soft/secure/record.rs"]
mod record;

use self::record::{
    ALERT, CLOSE_NOTIFY, Content, DATA, HANDSHAKE, HEADER_LEN, MAX_CONTENT_LEN, OVERHEAD,
    OWN_KEY_UPDATE, Parser, Refusal, TAG_LEN, claimed_len, complete_len, header,
};

/// A client and a server agree on all but tickets, and a record means the same without padding.
pub(super) fn records(mut bytes: &[u8]) -> Option<()> {
    let [mut client, mut unpadded, mut server] = [true, true, false].map(Parser::new);
    let mut server_agrees = true;
    while !bytes.is_empty() {
        let len = complete_len(bytes).ok()??;
        assert!((OVERHEAD..=OVERHEAD + MAX_CONTENT_LEN).contains(&len));
        assert_eq!(header(len - OVERHEAD)[3..], bytes[3..HEADER_LEN]);
        assert_eq!((claimed_len(bytes), complete_len(&bytes[..len - 1])), (Some(len), Ok(None)));

        let plain = &bytes[HEADER_LEN..len - TAG_LEN];
        let padding = plain.iter().rev().take_while(|&&byte| byte == 0).count();
        let bare = &plain[..plain.len() - padding];
        let content = client.parse(plain);
        assert_eq!(unpadded.parse(bare), content);
        if server_agrees && server.parse(plain) != content {
            assert_eq!(bare.last(), Some(&HANDSHAKE));
            server_agrees = false;
        }
        match content.map_err(Refusal::alert) {
            Ok(Content::Data { len }) => assert!(len > 0 && bare[len..] == [DATA]),
            Ok(Content::KeyUpdate { wants_ours }) => {
                assert!(bare.ends_with(&[wants_ours.into(), HANDSHAKE]));
            }
            Ok(Content::CloseNotify) => assert_eq!(bare[1..], [0, ALERT]),
            Ok(Content::FatalAlert { description }) => assert_eq!(bare[1..], [description, ALERT]),
            Ok(Content::Nothing) => assert!(bare == [DATA] || bare.last() != Some(&DATA)),
            Err(alert) => {
                let told = Parser::new(true).parse(&[alert[0], alert[1], ALERT]);
                assert_eq!(told, Ok(Content::FatalAlert { description: alert[1] }));
                return None;
            }
        }
        bytes = &bytes[len..];
    }
    Some(())
}

pub(super) fn sessions() -> Vec<Vec<u8>> {
    let record = |content: &[u8], content_type, padding| {
        let header = header(content.len() + padding);
        [&header, content, &[content_type], &vec![0; padding + TAG_LEN]].concat()
    };
    let data = [record(b"data\0", DATA, 3), record(b"", DATA, 0)].concat();
    let update = record(&OWN_KEY_UPDATE, HANDSHAKE, 0);
    let tickets =
        [record(&[4, 0, 0, 1, 7, 4, 0], HANDSHAKE, 1), record(&[0, 2, 7, 7], HANDSHAKE, 0)]
            .concat();
    let close = record(&CLOSE_NOTIFY, ALERT, 0);
    vec![[&data[..], &update, &data, &close].concat(), [tickets, data].concat()]
}
