//! Sends the library's `tracing` events to standard error and to the timeline.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::terminal;
use crate::timeline::{self, Recorder};

/// Installs the subscriber. `RUST_LOG` is a list such as `warn,tensorferry::timeline=debug`.
pub(crate) fn start(recorder: Option<Recorder>) {
    let warnings = Targets::new().with_default(LevelFilter::WARN);
    let chosen = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
    let filter = match chosen.map(|text| text.parse::<Targets>()) {
        None => warnings,
        Some(Ok(filter)) => filter,
        Some(Err(error)) => {
            terminal::note(&format!("warning: RUST_LOG is ignored: {error}"));
            warnings
        }
    };
    // Reporting a failed write would panic, since standard error is what failed.
    let logs =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let jobs = Targets::new().with_target(timeline::TARGET, LevelFilter::DEBUG);
    tracing_subscriber::registry()
        .with(logs.with_filter(filter))
        .with(recorder.map(|recorder| recorder.with_filter(jobs)))
        .init();
}
