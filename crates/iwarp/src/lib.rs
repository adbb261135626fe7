//! The iWARP wire format and pageferry's extensions, with no I/O, threads or clock.
