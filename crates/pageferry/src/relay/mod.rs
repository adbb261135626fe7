//! `pageferry relay`: carries this host's migrations until it is told to stop.

mod options;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Context;
use pageferry_relay::{Event, Hold, Intake, Relay, Rule, Status, give_up_privilege};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub(crate) use self::options::Options;
use crate::exit::Exit;
use crate::output::{Format, note};

/// The arguments of `pageferry relay`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// How it works.
    #[command(flatten)]
    pub options: Options,
    /// The host's settings [default: /etc/pageferry/relay.conf, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// Loads the rule, and relays. `host` has the options of the host's settings.
pub(crate) fn run(args: Args, host: Options) -> anyhow::Result<Exit> {
    let (settings, rule) = args.options.or(host).resolve()?;
    let (security, port) = (settings.security.clone(), settings.port);
    let (stop, signals) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::low_level::pipe::register(signal, signals.try_clone()?)?;
    }
    // First, so that a second relay fails before it has changed the first one's rule.
    let intakes = Intake::for_rule(&Status::new(rule.clone(), &settings))?;
    rule.load()?;
    let _hold = Hold::new(&rule).map_err(|error| {
        note(format_args!("pageferry: flushing the firewall will remove the rule: {error}"));
    });

    let serve = || {
        give_up_privilege(&security)?;
        let mut relay = Relay::new(settings)?;
        relay.listen(None)?;
        note(format_args!(
            "pageferry: relaying ports {} (peers: {}) through port {port} of {}, {}",
            rule.ports,
            rule.peers,
            relay.device_names().join(" and "),
            if rule.keyed { "encrypted" } else { "in clear text" }
        ));
        tell_systemd(NotifyState::Ready);
        relay.run(&intakes, &stop, |event| show(event, args.format)).context("cannot go on")
    };
    let served = serve();
    note(format_args!(
        "pageferry: the rule stays, so migrations from this host fail until a relay runs; \
         `nft delete table {}` lets them go in clear text",
        Rule::TABLE
    ));
    served.map(|()| Exit::Done)
}

fn show(event: Event, format: Format) {
    match event {
        // A log that cannot be written is no reason to break off migrations.
        Event::Ended(report) if format.json => _ = format.print(&report),
        Event::Ended(report) => note(report),
        Event::Draining(0) => {}
        Event::Draining(streams) => note(format_args!(
            "pageferry: stopping once the open streams ({streams}) have ended; a second signal breaks them off"
        )),
        Event::Alive => tell_systemd(NotifyState::Watchdog),
    }
}

/// Does nothing unless systemd has asked to be told.
fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::info!("cannot reach systemd: {error}");
    }
}
