//! Which device the program gets.

use pageferry_units::input::UsageError;
use pageferry_verbs::Device;

use crate::output::note;

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Choice {
    /// A NIC whose link is up, or else the soft device
    Auto,
    /// iWARP over TCP, with no NIC, kernel module or locked memory
    Soft,
    /// The real libibverbs, with faster registration and release
    Nic,
}

impl Choice {
    /// Whether it comes to a NIC. `Auto` says which, on standard error.
    pub(super) fn is_nic(self, has_key: bool) -> anyhow::Result<bool> {
        match self {
            Self::Nic if has_key => Err(UsageError(
                "a NIC's traffic is not encrypted: drop --device nic, or --key".into(),
            )
            .into()),
            Self::Nic => Ok(Device::nic(None).map(|_| true)?),
            Self::Soft => Ok(false),
            Self::Auto if has_key => {
                note("pageferry: using the soft device, as a NIC cannot encrypt");
                Ok(false)
            }
            Self::Auto => {
                let nic = Device::nic(None);
                match nic.as_ref().map(Device::attributes) {
                    Ok(nic) => note(format_args!(
                        "pageferry: using this host's RDMA devices, such as {} ({}), in clear text",
                        nic.name, nic.transport
                    )),
                    Err(why) => {
                        tracing::info!("{why}");
                        note("pageferry: using the soft device, as no RDMA NIC is usable");
                    }
                }
                Ok(nic.is_ok())
            }
        }
    }
}
