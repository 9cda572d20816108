//! The conformance suite on two CPU devices.

use std::process::ExitCode;

use tensorferry_conformance::{Suite, Target};
use tensorferry_cpu::CpuBackend;

fn main() -> ExitCode {
    Suite::new().with_target(Target::new("cpu", CpuBackend::new).with_ordinals([0, 1])).main()
}
