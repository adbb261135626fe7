//! libvirt's URIs, such as `qemu+ssh://root@[fd00::2]:22/system?keyfile=/key`.

use std::path::PathBuf;

use pageferry_units::input::Address;
use percent_encoding::percent_decode_str;

/// The host that `uri` names.
pub fn host(uri: &str) -> Option<Address> {
    let authority = uri.split_once("://")?.1.split(['/', '?']).next()?;
    authority.rsplit('@').next()?.parse().ok()
}

/// Where the daemon at `uri` may listen, in the order in which libvirt tries. Empty if it is not
/// reached by a Unix socket.
pub fn sockets(uri: &str) -> Vec<PathBuf> {
    let bare = uri.split('?').next().unwrap_or_default();
    let name = ["qemu:///", "qemu+unix:///"].iter().find_map(|scheme| bare.strip_prefix(scheme));
    let folder = match (name, parameter(uri, "socket")) {
        (Some(_), Some(socket)) => return vec![socket.into()],
        (Some("system"), None) => Some("/run".into()),
        (Some("session"), None) => std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from),
        _ => None,
    };
    let within = |folder: PathBuf| {
        ["virtqemud-sock", "libvirt-sock"].map(|name| folder.join("libvirt").join(name))
    };
    folder.into_iter().flat_map(within).collect()
}

pub(crate) fn uses_ssh(uri: &str) -> bool {
    uri.split_once("://").is_some_and(|(scheme, _)| scheme.ends_with("+ssh"))
}

pub(super) fn parameter(uri: &str, name: &str) -> Option<String> {
    let mut pairs = uri.split_once('?')?.1.split(['&', ';']).filter_map(|it| it.split_once('='));
    let (_, value) = pairs.rfind(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(percent_decode_str(value).decode_utf8_lossy().into())
}

/// `value` needs no escapes.
pub(super) fn with_parameter(uri: &str, name: &str, value: &str) -> String {
    let joint = if uri.contains('?') { '&' } else { '?' };
    format!("{uri}{joint}{name}={value}")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn the_host_or_the_socket_is_found_in_any_uri() {
        for (uri, host, socket) in [
            ("qemu+ssh://b/system?socket=/run/a", Some("b"), None),
            ("qemu+ssh://root@[fd00::2]:22/system?keyfile=/a@b", Some("fd00::2"), None),
            ("qemu+tls://b.example:16514/system", Some("b.example"), None),
            ("qemu://b/system", Some("b"), None),
            ("qemu+unix:///system?mode=legacy&socket=/run/a%20b", None, Some("/run/a b")),
            ("qemu:///system", None, Some("/run/libvirt/libvirt-sock")),
            ("alias", None, None),
        ] {
            assert_eq!(super::host(uri).map(|it| it.host).as_deref(), host, "{uri}");
            assert_eq!(super::sockets(uri).pop().as_deref(), socket.map(Path::new), "{uri}");
        }
    }
}
