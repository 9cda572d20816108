//! Faults that other transfer libraries have had, forced with the simulated device's controls.
//!
//! Work is stalled inside the device here, after it has been submitted. The conformance suite
//! covers work that is held before that.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorferry_core::{
    DeviceOptions, Error, Literal, MemorySpace, PeerSide, Route, Shape, StreamId, StreamKind,
    TransferOptions,
};
use tensorferry_sim::{Call, Fault, PeerLink, SimOptions};

use crate::support::{MIB, bytes, lab, on, pattern, until};

fn with_memory(mebibytes: u64) -> SimOptions {
    SimOptions::default().with_memory(mebibytes << 20)
}

#[test]
fn a_read_of_part_of_a_dropped_buffer_keeps_its_memory() {
    for in_tuple in [false, true] {
        lab(move |lab| {
            let (sim, controller) = lab.open(SimOptions::default());
            let value = |shift| {
                let leaf = Literal::from(pattern(shift, 4096));
                if in_tuple { Literal::tuple([Literal::scalar(1_u8), leaf]) } else { Ok(leaf) }
            };
            let parent = sim.upload(value(0)?)?;
            let leaf = parent.leaves()?.pop().unwrap();
            parent.ready().wait()?;
            let (stall, before) = (controller.stall(StreamKind::Download), controller.stats());
            let read = leaf.read_bytes(2048..)?;
            until(&controller, "it is queued", |s| s.batches_enqueued > before.batches_enqueued);
            drop((leaf, parent));
            sim.upload(value(100)?)?.ready().wait()?;
            stall.release();
            assert_eq!(read.wait()?.as_bytes()?, &pattern(0, 4096)[2048..]);
            Ok(())
        });
    }
}

#[test]
fn a_queued_write_to_a_dropped_buffer_does_not_hit_a_copy() {
    for route in [Route::Peer, Route::Host] {
        lab(move |lab| {
            let (first, _) = lab.open(SimOptions::default());
            let (second, controller) = lab.open(SimOptions::default());
            let source = first.upload(pattern(0, 4 * MIB))?;
            let mut temporary = second.zeros(&bytes(4 * MIB))?;
            temporary.ready().wait()?;
            let stall = controller.stall(StreamKind::Compute);
            let write =
                tensorferry_sim::launch(second.launch().write(&mut temporary), |_, out| {
                    out[0].as_bytes_mut().fill(1);
                    Ok(())
                })?;
            drop(temporary);
            let copy = source.copy_to_with(&second, &TransferOptions::new().route(route))?;
            copy.ready().wait()?;
            stall.release();
            write.wait()?;
            assert!(copy.to_vec::<u8>()? == pattern(0, 4 * MIB));
            Ok(())
        });
    }
}

#[test]
fn a_peer_link_that_drops_writes_is_found_and_bypassed() {
    let links = [
        (PeerLink::DropsWrites, Route::Host),
        (PeerLink::Absent, Route::Host),
        (PeerLink::Good, Route::Peer),
    ];
    for ((link, route), side) in
        links.into_iter().flat_map(|link| [(link, PeerSide::Source), (link, PeerSide::Destination)])
    {
        lab(move |lab| {
            let options = DeviceOptions::new().peer_side(side);
            let (a, _) = lab.open_with(SimOptions::default().with_peer_link(link), options.clone());
            let (b, _) = lab.open_with(SimOptions::default(), options);
            let source = a.upload(&[1_f32, 2., 3., 4., 5.])?;
            let there = source.copy_to(&b)?;
            assert_eq!(
                (there.route(), there.to_vec()?),
                (Some(route), vec![1_f32, 2., 3., 4., 5.])
            );
            // Each direction is proved by itself.
            let back = b.upload(&[6_f32, 7.])?.copy_to(&a)?;
            assert_eq!((back.route(), back.to_vec()?), (Some(Route::Peer), vec![6_f32, 7.]));
            let forced = source.copy_to_with(&b, &TransferOptions::new().route(Route::Peer));
            assert_eq!(forced.is_ok(), route == Route::Peer);
            Ok(())
        });
    }
}

#[test]
fn a_lost_device_fails_all_its_waiters_and_no_other_device() {
    for route in [Route::Peer, Route::Host] {
        lab(move |lab| {
            let (first, controller) = lab.open(SimOptions::default());
            let (second, _) = lab.open(SimOptions::default());
            let (source, options) =
                (first.upload(pattern(0, MIB))?, TransferOptions::new().route(route));
            source.copy_to_with(&second, &options)?.ready().wait()?;
            let (_stall, before) = (controller.stall_all(), controller.stats().batches_enqueued);
            let downloads = (0..8).map(|_| source.download()).collect::<Result<Vec<_>, _>>()?;
            let copy = source.copy_to_with(&second, &options)?;
            until(&controller, "some are queued", |stats| stats.batches_enqueued >= before + 2);
            controller.lose_device();
            for download in downloads {
                assert!(matches!(download.wait(), Err(Error::DeviceLost { .. })));
            }
            assert!(matches!(copy.to_vec::<u8>(), Err(Error::DeviceLost { .. })));
            assert!(first.synchronize().is_err());
            assert_eq!(first.stats().staging.in_use, 0);
            assert_eq!(second.upload(&[1_u8, 2])?.to_vec::<u8>()?, [1, 2]);
            Ok(())
        });
    }
}

#[test]
fn handles_drop_in_any_order_when_every_call_fails() {
    for (order, panicking) in (0..7).flat_map(|order| [(order, false), (order, true)]) {
        lab(move |lab| {
            let (sim, controller) = lab.open(SimOptions::default());
            let buffers = [sim.upload(pattern(0, 100))?, sim.upload(pattern(1, 2 * MIB))?];
            let writable = sim.zeros(&bytes(64))?;
            let (ready, download) = (writable.ready(), buffers[1].download()?);
            let hold = sim.hold([StreamId::download(0)])?;
            let held = buffers[0].download_with(&on(StreamId::download(0)))?;
            // A driver's errors are sticky once one call has found the device gone.
            controller.inject(Fault::device_loss());
            assert!(buffers[0].to_vec::<u8>().is_err());
            let mut handles: Vec<Box<dyn Send>> = vec![
                Box::new(sim),
                Box::new(buffers),
                Box::new(hold),
                Box::new(writable),
                Box::new(ready),
                Box::new(download),
                Box::new(held),
            ];
            handles.rotate_left(order);
            let unwound = catch_unwind(AssertUnwindSafe(move || {
                let _handles = handles;
                if panicking {
                    std::panic::resume_unwind(Box::new(()));
                }
            }));
            assert_eq!(unwound.is_err(), panicking);
            Ok(())
        });
    }
}

#[test]
fn an_allocation_waits_for_memory_that_a_copy_is_about_to_free() {
    lab(|lab| {
        let (sim, controller) = lab.open(with_memory(64));
        let old = sim.zeros(&bytes(48 * MIB))?;
        old.ready().wait()?;
        let (stall, before) = (controller.stall_all(), controller.stats());
        let read = old.read_bytes(..4096)?;
        drop(old);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let refused = |s: &tensorferry_sim::Stats| {
                    s.calls(Call::Allocate) > before.calls(Call::Allocate)
                };
                until(&controller, "the device has refused", refused);
                stall.release();
            });
            sim.zeros(&bytes(48 * MIB))?.ready().wait()
        })?;
        assert_eq!(read.wait()?.as_bytes()?, [0; 4096]);
        Ok(())
    });
}

#[test]
fn one_stalled_free_does_not_keep_other_memory_from_being_reused() {
    for space in [MemorySpace::DEVICE, MemorySpace::PINNED_HOST] {
        lab(move |lab| {
            let options = DeviceOptions::new().pinned_limit(8 << 20);
            let (sim, controller) = lab.open_with(with_memory(8), options);
            let options = TransferOptions::new().memory_space(space);
            let mut stuck = sim.zeros_with(&bytes(MIB), &options)?;
            stuck.ready().wait()?;
            let stall = controller.stall(StreamKind::Compute);
            let kernel = tensorferry_sim::launch(sim.launch().write(&mut stuck), |_, _| Ok(()))?;
            drop(stuck);
            let value = Literal::from(pattern(0, 2 * MIB));
            for _ in 0..100 {
                sim.upload_with(&value, &options)?.ready().wait()?;
            }
            assert!(!kernel.is_complete());
            stall.release();
            kernel.wait()
        });
    }
}

#[test]
fn small_buffers_do_not_pin_a_large_cached_block() {
    lab(|lab| {
        let (sim, _) = lab.open(with_memory(100));
        drop(sim.reserve(&bytes(60 * MIB))?);
        let small =
            (0..3).map(|i| sim.upload(pattern(i, 2 * MIB))).collect::<Result<Vec<_>, _>>()?;
        drop(sim.reserve(&bytes(60 * MIB))?);
        // This fits only once the cached block has gone back to the driver.
        drop(sim.reserve(&bytes(90 * MIB))?);
        assert!(small[2].to_vec::<u8>()? == pattern(2, 2 * MIB));
        Ok(())
    });
}

#[test]
fn the_largest_allocation_limits_a_leaf_and_not_a_tuple() {
    lab(|lab| {
        let (sim, controller) = lab.open(with_memory(1024).with_largest_allocation(256 << 20));
        let error = sim.reserve(&bytes(256 * MIB + 4)).unwrap_err().to_string();
        assert!(error.contains("268435460") && error.contains("268435456"), "{error}");
        drop(sim.reserve(&bytes(256 * MIB))?);
        let three: Shape = "(u8[209715200], u8[209715200], u8[209715200])".parse()?;
        drop(sim.reserve(&three)?);
        sim.synchronize()?;
        sim.trim();
        assert_eq!(controller.stats().device_bytes, 0);

        controller.set_memory_limit(500 << 20);
        assert!(matches!(sim.reserve(&three), Err(Error::OutOfMemory { .. })));
        assert_eq!(sim.stats().memory.in_use, 0);
        sim.trim();
        assert_eq!(controller.stats().device_bytes, 0);
        Ok(())
    });
}

#[test]
fn empty_leaves_never_reach_a_backend_that_rejects_size_zero() {
    for options in [SimOptions::default(), SimOptions::minimal()] {
        lab(move |lab| {
            let ((a, controller), (b, _)) = (lab.open(options.clone()), lab.open(options));
            let empties = [
                Literal::from(Vec::<f32>::new()),
                Literal::tuple([])?,
                Literal::from_vec(Vec::<u8>::new(), [2, 0, 3])?,
            ];
            for empty in &empties {
                assert_eq!(&a.upload(empty)?.duplicate()?.download()?.wait()?, empty);
            }
            assert_eq!(controller.stats().total_calls(), 0);
            let value = Literal::tuple(empties.into_iter().chain([Literal::scalar(7_i32)]))?;
            assert_eq!(a.upload(&value)?.duplicate()?.copy_to(&b)?.download()?.wait()?, value);
            Ok(())
        });
    }
}

#[test]
fn driver_calls_follow_bytes_and_not_leaves() {
    for count in [100, 1000, 10_000] {
        lab(move |lab| {
            let ((a, first), (b, second)) =
                (lab.open(SimOptions::default()), lab.open(SimOptions::default()));
            let leaf =
                |i| Literal::from_vec((0..50).map(|j| f64::from(i * 50 + j)).collect(), [10, 5]);
            let value = Literal::tuple((0..count).map(leaf).collect::<Result<Vec<_>, _>>()?)?;
            assert!(a.upload(&value)?.copy_to(&b)?.download()?.wait()? == value);
            let (first, second) = (first.stats(), second.stats());
            let mebibytes = count as u64 * 512 / MIB as u64;
            // Three transfers, two tables, and the proof of the link.
            let batches = first.batches_enqueued + second.batches_enqueued;
            assert!(batches <= 8 + 3 * mebibytes, "{batches} batches for {count} leaves");
            let allocations = first.calls(Call::Allocate);
            assert!(allocations <= 2 + mebibytes, "{allocations} allocations for {count} leaves");
            Ok(())
        });
    }
}

#[test]
fn the_first_chunk_of_a_copy_arrives_while_the_last_is_still_held() {
    const CHUNK: u64 = 64 << 10;
    lab(|lab| {
        let options = DeviceOptions::new().staging_limit(16 * CHUNK);
        let (a, source) = lab.open_with(SimOptions::minimal(), options.clone());
        let (b, destination) = lab.open_with(SimOptions::minimal(), options);
        let value = pattern(0, 32 * CHUNK as usize);
        let buffer = a.upload(&value)?;
        buffer.ready().wait()?;
        let stall = source.stall_all();
        let copy = buffer.copy_to(&b)?;
        stall.allow(1);
        until(&destination, "the first chunk has arrived", |stats| stats.bytes_copied == CHUNK);
        stall.allow(30);
        until(&destination, "all but one have arrived", |stats| stats.bytes_copied == 31 * CHUNK);
        assert!(!copy.ready().is_complete());
        stall.release();
        assert!(copy.to_vec::<u8>()? == value);
        assert!(source.stats().peak_staging_bytes <= 16 * CHUNK);
        Ok(())
    });
}

#[test]
fn a_lost_device_fails_a_buffer_whose_filler_is_idle() {
    lab(|lab| {
        let (sim, controller) = lab.open(SimOptions::default());
        let (buffer, filler) = sim.reserve(&bytes(4))?;
        let read = buffer.download()?;
        controller.lose_device();
        assert!(sim.upload(&[1_u8]).and_then(|other| other.ready().wait()).is_err());
        assert!(matches!(read.wait(), Err(Error::DeviceLost { .. })));
        assert!(matches!(filler.finish(), Err(Error::DeviceLost { .. })));
        Ok(())
    });
}

#[test]
fn idle_staging_is_given_up_for_pinned_memory() {
    lab(|lab| {
        let (sim, controller) = lab.open(SimOptions::default());
        sim.upload(pattern(0, 4 * MIB))?.ready().wait()?;
        assert!(sim.stats().staging.reserved >= 4 * MIB as u64);
        controller.set_host_memory_limit(10 * MIB as u64);
        assert_eq!(sim.pinned(8 * MIB)?.len(), 8 * MIB);
        assert_eq!(sim.stats().staging.reserved, 0);
        Ok(())
    });
}
