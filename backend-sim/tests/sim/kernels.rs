//! Simulated kernels among transfers.

use std::sync::mpsc;

use tensorferry_core::{Error, Literal, StreamId, StreamKind};
use tensorferry_sim::SimOptions;

use crate::support::{bytes, lab, pattern};

#[test]
fn kernels_on_several_streams_are_ordered_by_waits_on_the_device() {
    for seed in 0..10 {
        lab(move |lab| {
            let (sim, controller) = lab.open(SimOptions::default().with_seed(seed));
            let mut counter = sim.upload(&[0_u8; 4])?.try_into_mut().unwrap();
            counter.ready().wait()?;
            let stall = controller.stall_all();
            for (step, stream) in sim.streams().enumerate() {
                tensorferry_sim::launch(
                    sim.launch().write(&mut counter).stream(stream),
                    move |_, outputs| {
                        assert_eq!(outputs[0].as_bytes_mut(), [step as u8; 4]);
                        outputs[0].as_bytes_mut().fill(step as u8 + 1);
                        Ok(())
                    },
                )?;
            }
            stall.release();
            assert_eq!(counter.to_vec::<u8>()?, [sim.streams().count() as u8; 4]);
            Ok(())
        });
    }
}

#[test]
fn a_kernel_gets_leaves_and_ranges_in_order() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let leaves = [vec![1_u8, 2], vec![], vec![3]].map(Literal::from);
        let tuple = sim.upload(Literal::tuple(leaves)?)?;
        let mut output = sim.upload(&[9_u8; 6])?.try_into_mut().unwrap();
        let launch = sim.launch().read(&tuple).write_ranges(&mut output, [(0, 4..6), (0, 1..2)]);
        tensorferry_sim::launch(launch, |inputs, outputs| {
            assert_eq!(
                inputs.iter().map(|input| input.as_bytes()).collect::<Vec<_>>(),
                [&[1, 2][..], &[], &[3]]
            );
            outputs[0].as_bytes_mut().copy_from_slice(inputs[0].as_bytes());
            outputs[1].as_bytes_mut()[0] += inputs[2].as_bytes()[0];
            Ok(())
        })?;
        assert_eq!(output.to_vec::<u8>()?, [9, 12, 9, 9, 1, 2]);
        Ok(())
    });
}

#[test]
fn an_error_or_a_panic_fails_the_outputs_alone() {
    for panics in [false, true] {
        lab(move |lab| {
            let (sim, _) = lab.open(SimOptions::default());
            let (input, mut output) = (sim.upload(&[7_u8])?, sim.zeros(&bytes(1))?);
            let event = tensorferry_sim::launch(
                sim.launch().read(&input).write(&mut output),
                move |_, _| {
                    assert!(!panics, "bad weights");
                    Err(Error::other("bad weights"))
                },
            )?;
            let error = event.wait().unwrap_err();
            assert!(error.to_string().contains("bad weights"));
            assert_eq!(matches!(error, Error::Panicked { .. }), panics);
            assert!(output.to_vec::<u8>().is_err());
            assert_eq!(input.to_vec::<u8>()?, [7]);
            Ok(())
        });
    }
}

#[test]
fn a_failure_on_the_device_reaches_a_kernel_that_was_already_queued_behind_it() {
    lab(|lab| {
        let (sim, controller) = lab.open(SimOptions::default());
        let (mut first, mut second) = (sim.zeros(&bytes(4))?, sim.zeros(&bytes(4))?);
        sim.synchronize()?;
        let stall = controller.stall(StreamKind::Compute);
        tensorferry_sim::launch(sim.launch().write(&mut first), |_, _| {
            Err(Error::other("bad weights"))
        })?;
        let launch = sim.launch().read(&first).write(&mut second).stream(StreamId::peer(0));
        let event = tensorferry_sim::launch(launch, |_, _| Ok(()))?;
        stall.release();
        assert!(event.wait().is_err() && second.to_vec::<u8>().is_err());
        Ok(())
    });
}

#[test]
fn a_kernel_that_blocks_delays_no_other_stream() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let mut output = sim.zeros(&bytes(1))?;
        let (go, wait) = mpsc::channel();
        let event = tensorferry_sim::launch(sim.launch().write(&mut output), move |_, outputs| {
            outputs[0].as_bytes_mut()[0] = wait.recv().unwrap();
            Ok(())
        })?;
        for round in 0..20 {
            assert_eq!(sim.upload(pattern(round, 100))?.to_vec::<u8>()?, pattern(round, 100));
        }
        assert!(!event.is_complete());
        go.send(5).unwrap();
        assert_eq!(output.to_vec::<u8>()?, [5]);
        Ok(())
    });
}
