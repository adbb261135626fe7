//! Why no NIC can be opened.

/// Why there is no NIC to use.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum NoNic {
    #[error("no RDMA NIC can be used: {0}, or use the soft device")]
    Library(pageferry_abi::LoadError),
    #[error("this host has no RDMA NIC: load its driver and provider, or use the soft device")]
    None,
    #[error("there is no RDMA device called {name:?}; this host has {}", known.join(", "))]
    Unknown { name: String, known: Vec<String> },
    #[error("cannot open the RDMA device {name}: {cause}; check access to /dev/infiniband")]
    Unopened { name: String, cause: std::io::Error },
    #[error("the link is down on {}: bring it up, or use the soft device", .0.join(", "))]
    Down(Vec<String>),
    #[error(
        "RDMA's connection manager is unavailable: {0}; load the module rdma_ucm, and allow \
         access to /dev/infiniband/rdma_cm"
    )]
    ConnectionManager(std::io::Error),
}
