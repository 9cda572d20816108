//! Tests of the simulated device, and tests that need its controls.

mod broken;
mod detection;
mod harness;

/// After this, something has hung.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
