//! Simulated devices that are checked for races and leaks when a test ends.

use std::sync::mpsc;
use std::time::Duration;

use tensorferry_core::{Device, DeviceOptions, Result, Shape, StreamId, TransferOptions};
use tensorferry_sim::{Controller, SimBackend, SimOptions, Stats};

/// After this, something has hung.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// Lets work that wrongly does not wait show itself. Right work passes however long this is.
pub(crate) const A_WHILE: Duration = Duration::from_millis(50);
pub(crate) const MIB: usize = 1 << 20;

/// Opens the devices of one test.
#[derive(Default)]
pub(crate) struct Lab(Vec<Controller>);

impl Lab {
    pub(crate) fn open(&mut self, sim: SimOptions) -> (Device, Controller) {
        self.open_with(sim, DeviceOptions::new())
    }

    pub(crate) fn open_with(
        &mut self,
        sim: SimOptions,
        options: DeviceOptions,
    ) -> (Device, Controller) {
        let device =
            Device::with_options(SimBackend::with_options(self.0.len(), sim).unwrap(), options);
        let device = device.unwrap();
        let controller = Controller::of(&device).unwrap();
        self.0.push(controller.clone());
        (device, controller)
    }
}

/// Runs `test`, which must not hang, and after which its devices must free all and report nothing.
pub(crate) fn lab<T: Send + 'static>(
    test: impl FnOnce(&mut Lab) -> Result<T> + Send + 'static,
) -> T {
    let (alive, ended) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || {
        let (mut lab, _alive) = (Lab::default(), alive);
        (test(&mut lab), lab)
    });
    assert_eq!(ended.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected), "it hangs");
    let (result, lab) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    for controller in lab.0 {
        until(&controller, "all is freed", |stats| stats.live_objects() == 0);
        assert_eq!(controller.take_reports(), []);
    }
    result.unwrap()
}

#[track_caller]
pub(crate) fn until(controller: &Controller, what: &str, condition: impl FnMut(&Stats) -> bool) {
    let met = controller.wait_until(PATIENCE / 2, condition);
    assert!(met, "waited in vain until {what}: {:?}", controller.stats());
}

/// Byte `i` is `(i + shift) mod 251`.
pub(crate) fn pattern(shift: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|i| ((i + shift) % 251) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

pub(crate) fn bytes(len: usize) -> Shape {
    format!("u8[{len}]").parse().unwrap()
}

pub(crate) fn on(stream: StreamId) -> TransferOptions {
    TransferOptions::new().stream(stream)
}
