//! The conformance suite on simulated devices of several sorts.

use std::process::ExitCode;

use tensorferry_conformance::{Suite, Target};
use tensorferry_sim::{Fault, SimBackend, SimOptions};

fn target(name: &str, options: SimOptions) -> Target<SimBackend> {
    Target::new(name, move |ordinal| SimBackend::with_options(ordinal, options.clone()))
        .with_gate(|sim, stream| Ok(sim.controller().stall_stream(stream)))
        .with_fault(|sim, _| {
            sim.controller().inject(Fault::late_error());
            Ok(())
        })
        .with_check(|sim| sim.controller().take_reports().iter().map(|r| r.to_string()).collect())
}

fn main() -> ExitCode {
    let discrete = SimOptions::default().with_fast_memory(16 << 20);
    let unified = SimOptions::default()
        .with_seed(1)
        .with_host_visible_memory(true)
        .with_dedicated_writable_memory(true);
    Suite::new()
        .with_target(target("sim", discrete).with_ordinals([0, 1]).with_sparse_memory())
        .with_target(target("minimal", SimOptions::minimal().with_seed(2)).with_sparse_memory())
        .with_target(target("unified", unified))
        .main()
}
