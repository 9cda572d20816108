//! The conformance suite, on both ways of moving bytes.

use std::process::ExitCode;

use tensorferry_conformance::Suite;
use tensorferry_wgpu::WgpuBackend;

fn main() -> ExitCode {
    let portable = |ordinal| WgpuBackend::builder(ordinal).portable(true).open();
    Suite::new().with_backend("wgpu", WgpuBackend::new).with_backend("portable", portable).main()
}
