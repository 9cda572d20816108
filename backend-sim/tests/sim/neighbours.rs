//! Small leaves share a block, and still each has its own order, number and bytes.

use tensorferry_core::{Buffer, Device, Error, Literal, Region, Result, StreamId, TransferOptions};
use tensorferry_sim::SimOptions;

use crate::support::{A_WHILE, lab, on, pattern};

const HELD: StreamId = StreamId::download(0);

fn leaves_of(sizes: impl IntoIterator<Item = usize>) -> Result<Literal> {
    Literal::tuple(sizes.into_iter().enumerate().map(|(leaf, len)| pattern(leaf, len).into()))
}

fn three(device: &Device) -> Result<Buffer> {
    let tuple = device.upload(leaves_of([4, 300, 5])?)?;
    tuple.ready().wait().map(|()| tuple)
}

/// Without addresses there is no table, and a read of the tuple is one of all its block.
fn each_kind_and_leaf() -> impl Iterator<Item = (SimOptions, usize)> {
    let kinds = [SimOptions::default(), SimOptions::default().with_addresses(false)];
    kinds.into_iter().flat_map(|kind| [0, 1, 2].map(|leaf| (kind.clone(), leaf)))
}

#[test]
fn a_donated_leaf_waits_for_a_read_of_its_tuple() {
    for (options, leaf) in each_kind_and_leaf() {
        lab(move |lab| {
            let (sim, _) = lab.open(options);
            let (tuple, hold) = (three(&sim)?, sim.hold([HELD])?);
            let (read, donated) = (tuple.download_with(&on(HELD))?, tuple.element(leaf)?);
            drop(tuple);
            let write = donated.try_into_mut().unwrap().fill(7_u8)?;
            assert!(matches!(write.wait_timeout(A_WHILE), Err(Error::TimedOut { .. })));
            hold.release();
            assert_eq!(read.wait()?, leaves_of([4, 300, 5])?);
            write.wait()
        });
    }
}

#[test]
fn a_donated_leaf_does_not_wait_for_reads_of_its_neighbours() {
    for (options, leaf) in each_kind_and_leaf() {
        lab(move |lab| {
            let (sim, _) = lab.open(options);
            let (mut leaves, hold) = (three(&sim)?.leaves()?, sim.hold([HELD])?);
            let donated = leaves.remove(leaf);
            let read = sim.tuple(&leaves)?.download_with(&on(HELD))?;
            donated.try_into_mut().unwrap().fill(7_u8)?.wait()?;
            hold.release();
            let mut others = leaves_of([4, 300, 5])?.elements()?.to_vec();
            others.remove(leaf);
            assert_eq!(read.wait()?.elements()?, others);
            Ok(())
        });
    }
}

#[test]
fn leaves_in_another_order_or_twice_keep_their_own_bytes() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let value = leaves_of([256, 256, 70, 256, 1])?;
        let leaves = sim.upload(&value)?.leaves()?;
        let order = [0, 1, 1, 3, 4, 2, 3, 0];
        let expected = Literal::tuple(order.map(|at| value.elements().unwrap()[at].clone()))?;
        let tuple = sim.tuple(order.map(|at| &leaves[at]))?;
        assert_eq!(tuple.download()?.wait()?, expected);
        assert_eq!(tuple.duplicate()?.download()?.wait()?, expected);
        Ok(())
    });
}

#[test]
fn a_leaf_is_found_by_number_among_empty_and_nested_tuples() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let shape = "((), u8[1], ((), (u8[1], u8[1]), ()), (), (u8[1]), ())".parse()?;
        let (mut buffer, options) = (sim.zeros(&shape)?, TransferOptions::new());
        let region = |leaf| Region::new(leaf as u64, 0, 1).dst_leaf(leaf);
        buffer.write_regions(&[5, 6, 7, 8], &[3, 0, 2, 1].map(region), &options)?;
        let refusal = buffer.write_regions(&[0; 5], &[region(4)], &options);
        assert!(matches!(refusal, Err(Error::OutOfBounds { offset: 4, size: 4, .. })));
        let value = buffer.download()?.wait()?;
        assert!(value.leaves().map(|leaf| leaf.as_bytes().unwrap()[0]).eq(5..=8));
        Ok(())
    });
}

#[test]
fn a_loop_that_moves_between_threads_reuses_its_memory() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let round = || sim.upload(leaves_of([600_000; 6])?)?.ready().wait();
        round()?;
        let warm = sim.stats().memory;
        for _ in 0..4 {
            std::thread::scope(|scope| scope.spawn(round).join().unwrap())?;
        }
        assert_eq!(sim.stats().memory, warm);
        Ok(())
    });
}

#[test]
fn a_tuple_that_is_refused_allocates_nothing() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let refusal = sim.zeros(&"(u8[2000000], u8[2000000], u8[1]{0:S(9)})".parse()?);
        assert!(matches!(refusal, Err(Error::Unsupported { .. })));
        assert_eq!(sim.stats().driver_allocations(), 0);
        Ok(())
    });
}

#[test]
fn a_download_in_several_jobs_waits_for_each() {
    lab(|lab| {
        let (sim, _) = lab.open(SimOptions::default());
        let value = leaves_of([40 << 20, 300, 40 << 20, 7])?;
        let mut buffer = sim.upload(&value)?.try_into_mut().unwrap();
        buffer.ready().wait()?;
        let (hold, first) = (sim.hold([StreamId::upload(0)])?, [Region::new(0, 0, 4)]);
        buffer.write_regions(&pattern(0, 4), &first, &on(StreamId::upload(0)))?;
        let read = buffer.download_with(&on(StreamId::download(0)))?;
        // This write waits for the read of the last leaf, which is not held.
        buffer.fill_ranges([(3, 0..1)], 0, &on(StreamId::upload(1)))?.wait()?;
        assert!(matches!(read.event().wait_timeout(A_WHILE), Err(Error::TimedOut { .. })));
        hold.release();
        assert!(read.wait()? == value);
        Ok(())
    });
}
