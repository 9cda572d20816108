//! Users' code that panics or answers wrongly, and failures that must stay where they are.

use std::sync::mpsc;

use tensorferry_core::{
    ArrayShape, Buffer, Device, DeviceOptions, ElementType, Error, Hints, Literal, Region, Result,
    Shape, StreamId, StreamKind, TransferManager, native,
};
use tensorferry_sim::{Fault, SimBackend, SimOptions};

use crate::support::{PATIENCE, bytes, lab, on, pattern};

/// Panics in the method with this name.
struct Faulty(&'static str);

impl TransferManager for Faulty {
    fn device_shape(&self, host: &ArrayShape, _: &Hints) -> Result<ArrayShape> {
        assert_ne!(self.0, "device_shape");
        Ok(host.clone())
    }

    fn byte_size(&self, shape: &Shape) -> u64 {
        assert_ne!(self.0, if shape.as_tuple().is_some() { "table_size" } else { "array_size" });
        shape.as_tuple().map_or(shape.byte_size(), |elements| 8 * elements.len() as u64)
    }

    fn encode_table(&self, _: &[u64], _: &mut [u8]) {
        assert_ne!(self.0, "encode_table");
    }
}

#[test]
fn a_panic_in_the_manager_is_an_error() {
    for method in ["device_shape", "array_size", "table_size", "encode_table"] {
        lab(move |lab| {
            let options = DeviceOptions::new().transfer_manager(Faulty(method));
            let (sim, _) = lab.open_with(SimOptions::default(), options);
            let whole = sim.upload(Literal::tuple([Literal::scalar(1_u8)])?);
            let joined = sim.upload(&[1_u8]).and_then(|leaf| sim.tuple([leaf]));
            for result in [whole, joined] {
                assert!(matches!(result, Err(Error::Panicked { .. })), "{method}: {result:?}");
            }
            sim.synchronize()
        });
    }
}

/// Bytes whose `Drop` panics.
#[derive(Debug)]
struct Brittle(Vec<u8>);

impl AsRef<[u8]> for Brittle {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Brittle {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Brittle {
    fn drop(&mut self) {
        panic!("cannot unmap");
    }
}

#[test]
fn several_owners_that_panic_when_dropped_stop_nothing() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let shape = ArrayShape::new(ElementType::U8, [4])?;
        let leaf = |shift| Literal::from_bytes(Brittle(pattern(shift, 4)), shape.clone());
        let hold = sim.hold(sim.streams())?;
        let pair = sim.upload(Literal::tuple([leaf(0)?, leaf(1)?])?)?;
        let object = || Literal::opaque(std::sync::Arc::new(Brittle(Vec::new())));
        drop(sim.upload(Literal::tuple([object(), object(), Literal::scalar(1_u8)])?)?);
        let pages = vec![sim.pin(Brittle(pattern(2, 4)))?, sim.pin(Brittle(pattern(6, 4)))?];
        let regions = [Region::new(0, 0, 4), Region::new(0, 4, 4).src_leaf(1)];
        let mut joined = sim.zeros(&bytes(8))?;
        drop(joined.write_pinned_regions(pages, &regions, &on(StreamId::upload(0))));
        hold.release();
        assert_eq!(pair.element(1)?.to_vec::<u8>()?, pattern(1, 4));
        assert_eq!(joined.to_vec::<u8>()?, pattern(2, 8));
        Ok(())
    });
}

impl std::fmt::Display for Brittle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a brittle error")
    }
}

impl std::error::Error for Brittle {}

#[test]
fn an_error_that_panics_when_dropped_stops_nothing() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        for _ in 0..2 {
            let (buffer, filler) = sim.reserve(&bytes(4))?;
            let mut target = sim.zeros(&bytes(4))?;
            drop(target.copy_from(&buffer, &[Region::new(0, 0, 4)], &on(StreamId::peer(0)))?);
            target.write(vec![5_u8; 4])?;
            drop(buffer);
            filler.fail(Error::other(Brittle(Vec::new())));
            assert_eq!(target.to_vec::<u8>()?, [5; 4]);
        }
        Ok(())
    });
}

#[test]
fn pinned_pages_never_get_the_remains_of_a_write_that_fails_late() {
    lab(|lab| {
        let (sim, controller) = lab.open(SimOptions::default());
        const LEN: usize = 4096;
        let (source, pages) = (sim.upload(&[1_u8; LEN])?, sim.pinned(LEN)?);
        drop(sim.upload(&[0xAB_u8; LEN])?);
        sim.synchronize()?;
        let stall = controller.stall(StreamKind::Peer);
        controller.inject(Fault::late_error());
        let broken = source.duplicate_with(&on(StreamId::peer(0)))?;
        // Returns once the copy is on its stream.
        native::with_events::<SimBackend, _>(&sim, &broken.ready(), |_| ())?;
        let all = [Region::new(0, 0, LEN as u64)];
        let read = broken.read_pinned_regions(pages, &all, &on(StreamId::download(0)));
        stall.release();
        let (pages, outcome) = read.wait();
        assert!(outcome.is_err());
        assert!(pages.iter().all(|&byte| byte == 0), "the pages hold stale bytes");
        Ok(())
    });
}

#[test]
fn a_kernel_that_reports_another_devices_loss_does_not_lose_its_own() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let (other, controller) = lab.open(SimOptions::default());
        controller.lose_device();
        let lost = || other.upload(&[1_u8])?.ready().wait();
        let error = lost().unwrap_err();
        // SAFETY: it enqueues nothing.
        let result = unsafe { native::submit::<SimBackend>(sim.launch(), |_| Err(error)) };
        assert!(matches!(result, Err(Error::DeviceLost { .. })));
        assert_eq!(sim.upload(&[2_u8])?.to_vec::<u8>()?, [2]);
        Ok(())
    });
}

#[test]
fn a_launch_may_start_transfers_after_it_has_proved_a_peer_link() {
    lab(|lab| {
        let options = DeviceOptions::new().single_stream(true);
        let (sim, _) = lab.open_with(SimOptions::default(), options);
        let (other, _) = lab.open(SimOptions::default());
        let source = sim.upload(&[1_u8])?;
        let mut started = Vec::<Buffer>::new();
        // SAFETY: it enqueues nothing, and waits for no work of the device.
        unsafe {
            native::submit::<SimBackend>(sim.launch(), |_| {
                started.extend([source.copy_to(&other)?, sim.upload(&[2_u8])?]);
                Ok(())
            })
        }?;
        assert_eq!([started[0].to_vec::<u8>()?, started[1].to_vec()?], [[1], [2]]);
        Ok(())
    });
}

#[test]
fn a_barrier_covers_the_work_before_earlier_barriers() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let hold = sim.hold([StreamId::upload(0)])?;
        let held = sim.upload_with(vec![1_u8], &on(StreamId::upload(0)))?;
        let (done, barriers) = mpsc::channel();
        // Each would wait for all those before it, were they not folded into one.
        for _ in 0..2000 {
            drop(sim.upload_with(vec![1_u8], &on(StreamId::upload(0)))?);
            drop(sim.barrier());
        }
        let mut free = sim.zeros(&bytes(1))?;
        tensorferry_sim::launch(sim.launch().write(&mut free), |_, _| Ok(()))?.wait()?;
        let last = sim.barrier();
        assert!(!last.is_complete());
        last.on_done(move |_| _ = done.send(held.ready().is_complete()));
        hold.release();
        assert_eq!(barriers.recv_timeout(PATIENCE), Ok(true));
        Ok(())
    });
}

#[test]
fn a_kernel_cannot_wait_for_its_own_device() {
    lab(|_| {
        let [cpu, other] =
            [0, 1].map(|at| Device::new(tensorferry_cpu::CpuBackend::new(at).unwrap()).unwrap());
        let refusal = cpu.launch().run(|_, _| other.synchronize().and_then(|()| cpu.synchronize()));
        assert!(refusal.unwrap_err().to_string().contains("on cpu:0 cannot synchronize"));
        let own = cpu.clone();
        assert!(cpu.launch().spawn(move |_, _| own.synchronize())?.wait().is_err());
        cpu.synchronize()
    });
}

#[test]
fn strings_are_refused_as_operands() {
    lab(|_| {
        let cpu = Device::new(tensorferry_cpu::CpuBackend::new(0)?)?;
        let names = cpu.upload(Literal::strings(vec!["a".into()], [1])?)?;
        let refusal = cpu.launch().read(&names).run(|_, _| Ok(()));
        assert!(refusal.unwrap_err().to_string().contains("string[1]"));
        Ok(())
    });
}
