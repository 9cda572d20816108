//! The limit of a host device: `memcpy` between warm pages, on one thread and on all.

use std::cell::RefCell;
use std::hint::black_box;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;
use tensorferry::backend::HostMemory;

use super::timing::{Contender, Turn};
use super::workload::fill_with_noise;

/// Threads share out whole pages.
const PAGE: usize = 4096;
/// Tells the helper threads to end.
const STOP: usize = usize::MAX;

/// A source and a destination in the same aligned, huge-page memory that the device itself has.
struct Ends([HostMemory; 2]);

impl Ends {
    fn slices(&mut self) -> [&mut [u8]; 2] {
        self.0.each_mut().map(|memory| {
            // SAFETY: the memory is initialised, and is borrowed mutably for as long as the slice.
            unsafe { std::slice::from_raw_parts_mut(memory.as_ptr().as_ptr(), memory.size()) }
        })
    }
}

pub(super) fn contenders(bytes: u64) -> Result<Vec<Contender<'static>>> {
    let mut ends = Ends([HostMemory::new(bytes)?, HostMemory::new(bytes)?]);
    let [source, _] = ends.slices();
    fill_with_noise(source, 0);
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let part = source.len().div_ceil(threads).next_multiple_of(PAGE);
    let divisible = part < source.len();

    let ends = Rc::new(RefCell::new(ends));
    let contender = |name, part: usize| {
        let ends = ends.clone();
        Contender::with_setup(name, move |turn| {
            let mut ends = ends.borrow_mut();
            let [source, destination] = ends.slices();
            copy_in_parts(source, destination, part, turn)
        })
    };
    let mut contenders = vec![contender("memcpy", usize::MAX)];
    contenders.extend(divisible.then(|| contender("threaded memcpy", part)));
    Ok(contenders)
}

/// Gives each `part` a thread. They are running before the clock starts, and never sleep, so that
/// the limit has no wake-up in it.
fn copy_in_parts(
    source: &[u8],
    destination: &mut [u8],
    part: usize,
    turn: &Turn,
) -> Result<Vec<f64>> {
    let copy = |from: &[u8], to: &mut [u8]| black_box(to).copy_from_slice(black_box(from));
    if part >= source.len() {
        return turn.time(|| {
            copy(source, destination);
            Ok(())
        });
    }
    // How many copies have been asked for, and how often a helper has become ready for the next.
    let (asked, ready) = (&AtomicUsize::new(0), &AtomicUsize::new(0));
    let mut parts = source.chunks(part).zip(destination.chunks_mut(part));
    let (own_from, own_to) = parts.next().expect("the source is longer than one part");
    let helpers = parts.len();
    thread::scope(|scope| {
        let help = |(from, to): (_, _)| {
            let helper = move || {
                let to: &mut [u8] = to;
                for round in 1.. {
                    ready.fetch_add(1, Ordering::Release);
                    if reach(asked, round) == STOP {
                        break;
                    }
                    copy(from, to);
                }
            };
            thread::Builder::new().spawn_scoped(scope, helper).map(drop)
        };
        let samples = parts.try_for_each(help).map_err(Into::into).and_then(|()| {
            reach(ready, helpers);
            turn.time(|| {
                let round = asked.fetch_add(1, Ordering::Release) + 1;
                copy(own_from, own_to);
                reach(ready, (round + 1) * helpers);
                Ok(())
            })
        });
        asked.store(STOP, Ordering::Release);
        samples
    })
}

/// Spins until `counter` is at least `goal`, and returns it.
fn reach(counter: &AtomicUsize, goal: usize) -> usize {
    loop {
        for _ in 0..256 {
            match counter.load(Ordering::Acquire) {
                value if value >= goal => return value,
                _ => std::hint::spin_loop(),
            }
        }
        thread::yield_now();
    }
}
