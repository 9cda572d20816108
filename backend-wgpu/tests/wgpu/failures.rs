//! A lost device, a full one and a missing one are errors, and dropping is clean in any order.

use std::sync::mpsc;

use tensorferry_core::backend::{Backend, Direction};
use tensorferry_core::{Device, Error, MemorySpace, Result};
use tensorferry_wgpu::WgpuBackend;
use tensorferry_wgpu::interop::wgpu31::{self, wgpu};

use crate::Test;
use crate::interop::tests;
use crate::rig::{Rig, assert_refused, bytes, pattern};

pub(crate) const TESTS: &[Test] = tests![
    a_destroyed_device_fails_all_work,
    destroying_during_transfers_ends_them,
    mapped_memory_outlives_a_destroyed_device,
    a_leaf_above_the_users_limit_is_refused,
    sizes_outside_the_contract_are_refused,
    a_missing_ordinal_is_unavailable,
    buffers_outlive_every_device_handle,
    a_process_exits_cleanly_during_transfers,
];

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::DeviceLost { .. })), "{result:?}");
}

fn a_destroyed_device_fails_all_work(rig: &Rig) -> Result<()> {
    let (lost, told) = mpsc::channel();
    rig.device.set_device_lost_callback(move |reason, _| _ = lost.send(reason));
    let before = rig.gpu.upload(pattern(1, 1000))?;
    before.ready().wait()?;
    rig.device.destroy();

    assert_lost(before.duplicate().and_then(|copy| copy.ready().wait()).and_then(|()| {
        // Memory that the host can reach is copied without the device, so ask for more of it.
        rig.gpu.upload(pattern(2, 4 << 20))?.ready().wait()
    }));
    assert_lost(before.to_vec::<u8>());
    assert_lost(wgpu31::record_event(&rig.gpu));
    assert_lost(wgpu31::from_device(&rig.device, &rig.queue));
    assert_eq!(told.recv(), Ok(wgpu::DeviceLostReason::Destroyed));
    Ok(())
}

fn destroying_during_transfers_ends_them(rig: &Rig) -> Result<()> {
    let data = pattern(3, (1 << 20) + 1);
    let (started, running) = mpsc::channel();
    let transfers = |started: mpsc::Sender<()>| -> Result<()> {
        loop {
            assert!(rig.gpu.upload(&data)?.duplicate()?.to_vec::<u8>()? == data);
            // A submission, so that the loss is met even where the host does the copying.
            wgpu31::record_event(&rig.gpu)?.wait()?;
            _ = started.send(());
        }
    };
    std::thread::scope(|threads| {
        let workers =
            [started.clone(), started].map(|started| threads.spawn(|| transfers(started)));
        running.iter().take(4).for_each(drop);
        rig.device.destroy();
        workers.into_iter().for_each(|worker| assert_lost(worker.join().unwrap()));
    });
    Ok(())
}

fn mapped_memory_outlives_a_destroyed_device(rig: &Rig) -> Result<()> {
    // So large that the allocator gives it back to the system when it is freed.
    const LEN: usize = 130 << 20;
    let backend = wgpu31::builder(&rig.device, &rig.queue).portable(rig.portable).open()?;
    let mut chunk = backend.allocate_staging(LEN, Direction::Upload)?;
    // SAFETY: the chunk is new.
    let start = unsafe { backend.map_staging(&mut chunk, LEN) }?;
    rig.device.destroy();
    assert_lost(backend.allocate(256, MemorySpace::DEVICE));
    // SAFETY: the chunk is still mapped, and the byte is within it.
    let last = unsafe {
        start.add(LEN - 1).write_volatile(42);
        start.add(LEN - 1).read_volatile()
    };
    assert_eq!(last, 42);
    Ok(())
}

fn a_leaf_above_the_users_limit_is_refused(rig: &Rig) -> Result<()> {
    let limit = rig.device.limits().max_buffer_size;
    assert_eq!(rig.gpu.info().largest_allocation(), limit);
    assert_refused(rig.gpu.zeros(&bytes(limit + 1).into()), &limit.to_string());
    assert_eq!(rig.gpu.upload(&[7u8])?.to_vec::<u8>()?, [7]);
    Ok(())
}

fn sizes_outside_the_contract_are_refused(rig: &Rig) -> Result<()> {
    let backend = rig.gpu.backend::<WgpuBackend>().unwrap();
    for bytes in [0, usize::MAX] {
        assert_refused(backend.allocate(bytes as u64, MemorySpace::DEVICE), "allocates 1 to");
        assert_refused(backend.allocate_staging(bytes, Direction::Upload), "allocates 1 to");
    }
    Ok(())
}

fn a_missing_ordinal_is_unavailable(rig: &Rig) -> Result<()> {
    let count = tensorferry_wgpu::devices()?.len();
    let result = WgpuBackend::builder(count).portable(rig.portable).open();
    assert_refused(result, &format!("wgpu:{count} is not available: the last device is"));
    Ok(())
}

fn buffers_outlive_every_device_handle(rig: &Rig) -> Result<()> {
    let data = pattern(4, 3 << 20);
    let buffer = Rig::new(rig.portable)?.gpu.upload(data.clone())?;
    let found = std::thread::spawn(move || buffer.to_vec::<u8>()).join().unwrap()?;
    assert!(found == data);
    Ok(())
}

/// Makes the test program the child below. Its value says whether to be portable.
pub(crate) const EXIT_EARLY: &str = "TENSORFERRY_WGPU_TEST_EXIT_EARLY";

fn a_process_exits_cleanly_during_transfers(rig: &Rig) -> Result<()> {
    let mut child = std::process::Command::new(std::env::current_exe().map_err(Error::other)?);
    let output = child.env(EXIT_EARLY, rig.portable.to_string()).output().map_err(Error::other)?;
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !said.contains("panicked"), "{}: {said}", output.status);
    Ok(())
}

/// Leaves one device busy and another being dropped by its own threads.
pub(crate) fn leave_transfers_running(portable: bool) -> Result<()> {
    let open = || Device::new(WgpuBackend::builder(0).portable(portable).open()?);
    let (busy, ending) = (open()?, open()?);
    let large = busy.upload(vec![1u8; 16 << 20])?;
    for _ in 0..8 {
        drop(large.duplicate()?.download()?);
    }
    ending.upload(vec![2u8; 1000])?.duplicate()?.ready().wait()
}
