//! The simulated device, called directly: what it reports, and how its controls act.

use std::collections::HashSet;

use tensorferry_core::backend::{Backend, CopyOp, Direction, Place, StreamKind};
use tensorferry_core::shape::MemorySpace;
use tensorferry_core::{Error, Result};
use tensorferry_sim::ReportKind::{self, *};
use tensorferry_sim::{
    Call, Fault, SimBackend, SimEvent, SimMemory, SimOptions, SimStaging, SimStream,
};

type Op<'a> = CopyOp<'a, SimMemory, SimStaging>;

/// Safe forms of the calls: the simulated device checks its caller instead of trusting it.
struct Sim(SimBackend);

impl Sim {
    fn new() -> Self {
        Self::with(SimOptions::default())
    }

    fn with(options: SimOptions) -> Self {
        Self(SimBackend::with_options(0, options).unwrap())
    }

    fn memory(&self) -> SimMemory {
        self.0.allocate(1024, MemorySpace::DEVICE).unwrap()
    }

    fn streams<const N: usize>(&self) -> [SimStream; N] {
        [(); N].map(|()| self.0.create_stream(StreamKind::Peer).unwrap())
    }

    fn copy(&self, stream: &mut SimStream, batch: &[Op<'_>]) -> Result<()> {
        // SAFETY: see the type.
        unsafe { self.0.copy(stream, batch) }
    }

    fn fill(
        &self,
        stream: &mut SimStream,
        memory: &SimMemory,
        range: std::ops::Range<u64>,
        byte: u8,
    ) {
        let word = u32::from_le_bytes([byte; 4]);
        // SAFETY: see the type.
        let taken = unsafe { self.0.fill(stream, memory, range, word) };
        assert!(taken.unwrap());
    }

    fn record(&self, stream: &mut SimStream) -> SimEvent {
        self.0.record(stream).unwrap()
    }

    fn wait(&self, stream: &mut SimStream, event: &SimEvent) {
        // SAFETY: see the type.
        unsafe { self.0.wait(stream, event) }.unwrap();
    }

    fn finish(&self, stream: &mut SimStream) -> Result<()> {
        self.0.synchronize(&self.record(stream))
    }

    fn map(&self, chunk: &mut SimStaging) -> Result<u8> {
        // SAFETY: see the type; a mapping has at least one byte.
        unsafe { self.0.map_staging(chunk, 256).map(|start| start.read()) }
    }

    fn first_byte(&self, memory: &SimMemory) -> u8 {
        let [mut stream] = self.streams();
        let mut chunk = self.0.allocate_staging(256, Direction::Download).unwrap();
        self.copy(&mut stream, &[download(memory, &chunk)]).unwrap();
        self.finish(&mut stream).unwrap();
        self.map(&mut chunk).unwrap()
    }

    fn found(&self) -> Vec<ReportKind> {
        self.0.controller().take_reports().iter().map(|report| report.kind()).collect()
    }
}

fn op<'a>(src: &'a SimMemory, from: u64, dst: &'a SimMemory, to: u64, len: u64) -> Op<'a> {
    CopyOp { src: Place::Memory(src, from), dst: Place::Memory(dst, to), len }
}

fn download<'a>(memory: &'a SimMemory, chunk: &'a SimStaging) -> Op<'a> {
    CopyOp { src: Place::Memory(memory, 0), dst: Place::Staging(chunk, 0), len: 256 }
}

#[test]
fn unordered_accesses_race_only_if_they_share_a_byte_and_one_writes() {
    // Whether each writes, where the second starts, and whether that is a race.
    let table = [
        (true, true, 99, true),
        (true, false, 99, true),
        (false, true, 0, true),
        (false, false, 0, false),
        (true, true, 100, false),
    ];
    for (first_writes, second_writes, start, races) in table {
        let sim = Sim::new();
        let ([mut a, mut b], shared, others) =
            (sim.streams(), sim.memory(), [sim.memory(), sim.memory()]);
        let access = |writes, at, other| match writes {
            true => op(other, 0, &shared, at, 100),
            false => op(&shared, at, other, 0, 100),
        };
        sim.copy(&mut a, &[access(first_writes, 0, &others[0])]).unwrap();
        sim.copy(&mut b, &[access(second_writes, start, &others[1])]).unwrap();
        assert_eq!(sim.found(), [Race][..usize::from(races)]);
    }
}

#[test]
fn a_race_names_both_batches_and_the_bytes() {
    let sim = Sim::new();
    let ([mut a, mut b], memory) = (sim.streams(), sim.memory());
    sim.fill(&mut a, &memory, 0..64, 1);
    sim.fill(&mut b, &memory, 32..128, 1);
    assert_eq!(
        sim.0.controller().take_reports()[0].to_string(),
        "race: on sim:0, in 1024 bytes of device memory at 0x1000000000000, batch 1 of stream 1 \
         (peer) writes bytes 32..64 and batch 1 of stream 2 (peer) writes them, in no order"
    );
}

#[test]
fn waits_order_work_through_other_streams_but_not_past_their_event() {
    let sim = Sim::new();
    let ([mut a, mut b, mut c], memory) = (sim.streams(), sim.memory());
    sim.fill(&mut a, &memory, 0..64, 1);
    sim.wait(&mut b, &sim.record(&mut a));
    sim.fill(&mut a, &memory, 64..128, 1);
    sim.wait(&mut c, &sim.record(&mut b));
    sim.fill(&mut c, &memory, 0..64, 2);
    assert_eq!(sim.found(), []);
    sim.fill(&mut c, &memory, 64..128, 2);
    assert_eq!(sim.found(), [Race]);
}

#[test]
fn completion_orders_work_only_once_the_host_has_seen_it() {
    let sim = Sim::new();
    let ([mut a, mut b, mut c], memory) = (sim.streams(), sim.memory());
    sim.fill(&mut a, &memory, 0..128, 1);
    let written = sim.record(&mut a);
    while sim.0.controller().stats().batches_run == 0 {
        sim.finish(&mut b).unwrap();
    }
    sim.fill(&mut b, &memory, 0..64, 2);
    assert_eq!(sim.found(), [Race]);
    sim.wait(&mut c, &written);
    sim.finish(&mut c).unwrap();
    sim.fill(&mut b, &memory, 64..128, 2);
    assert_eq!(sim.found(), []);
}

#[test]
fn mapping_a_chunk_is_an_access() {
    let sim = Sim::new();
    let ([mut stream], memory) = (sim.streams(), sim.memory());
    let mut chunk = sim.0.allocate_staging(256, Direction::Download).unwrap();
    sim.copy(&mut stream, &[download(&memory, &chunk)]).unwrap();
    sim.map(&mut chunk).unwrap();
    assert_eq!(sim.found(), [Race]);
}

#[test]
fn the_host_may_not_change_a_pinned_source_under_its_copy() {
    let sim = Sim::new();
    let ([mut stream], memory) = (sim.streams(), sim.memory());
    let pinned = sim.0.allocate(1024, MemorySpace::PINNED_HOST).unwrap();
    sim.copy(&mut stream, &[op(&pinned, 0, &memory, 0, 1024)]).unwrap();
    // SAFETY: the byte exists, and nothing runs before the next `synchronize`.
    unsafe { sim.0.host_pointer(&pinned, Direction::Upload).unwrap().add(1023).write(7) };
    sim.finish(&mut stream).unwrap();
    assert_eq!(sim.found(), [Race]);
}

#[test]
fn dropping_what_work_still_uses_is_reported_and_harmless() {
    let sim = Sim::new();
    let ([mut stream], src, dst) = (sim.streams(), sim.memory(), sim.memory());
    sim.copy(&mut stream, &[op(&src, 0, &dst, 0, 8)]).unwrap();
    let event = sim.record(&mut stream);
    drop((src, stream));
    assert_eq!(sim.found(), [UseAfterFree; 2]);
    sim.0.synchronize(&event).unwrap();
    drop((dst, event));
    assert_eq!((sim.found(), sim.0.controller().stats().live_objects()), (vec![], 0));
}

#[test]
fn forbidden_batches_are_refused_and_reported() {
    let (sim, other) = (Sim::new(), Sim::new());
    let ([mut stream], a, b, foreign) = (sim.streams(), sim.memory(), sim.memory(), other.memory());
    let chunk = |direction| sim.0.allocate_staging(256, direction).unwrap();
    let (up, down, mut mapped) =
        (chunk(Direction::Upload), chunk(Direction::Download), chunk(Direction::Download));
    sim.map(&mut mapped).unwrap();
    let batches: [(&str, &[Op<'_>]); 11] = [
        ("empty", &[]),
        ("size of zero", &[op(&a, 0, &b, 0, 0)]),
        ("outside", &[op(&a, 1000, &b, 0, 25)]),
        ("outside", &[op(&a, 0, &b, u64::MAX, 2)]),
        ("another device", &[op(&a, 0, &foreign, 0, 1)]),
        ("bytes 9..10", &[op(&a, 0, &a, 9, 10)]),
        ("bytes 9..10", &[op(&a, 0, &b, 0, 10), op(&a, 0, &b, 9, 10)]),
        ("bytes 50..51", &[op(&a, 0, &b, 0, 100), op(&a, 1, &b, 100, 1), op(&b, 200, &a, 50, 1)]),
        ("wrong way", &[download(&a, &up)]),
        ("mapped", &[download(&a, &mapped)]),
        ("staging to staging", &[CopyOp { src: Place::Staging(&up, 0), ..download(&a, &down) }]),
    ];
    for (words, batch) in batches {
        let error = sim.copy(&mut stream, batch).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert_eq!(sim.found(), [Violation]);
    }
    assert!(sim.0.allocate(0, MemorySpace::DEVICE).is_err());
    assert!(sim.0.allocate(8, MemorySpace::FAST).is_err());
    assert!(sim.0.allocate_staging(100, Direction::Upload).is_err());
    assert_eq!(sim.found(), [Violation; 3]);
    assert_eq!(sim.0.controller().stats().batches_enqueued, 0);
}

#[test]
fn new_memory_is_hidden_garbage() {
    let sim = Sim::new();
    let memory = sim.memory();
    assert_eq!(sim.0.host_pointer(&memory, Direction::Download), None);
    assert_eq!(sim.first_byte(&memory), 0xdb);
}

#[test]
fn the_seed_chooses_the_order_of_streams() {
    let winner = |seed| {
        let sim = Sim::with(SimOptions::default().with_seed(seed));
        let (mut streams, memory) = (sim.streams::<3>(), sim.memory());
        let events = [0, 1, 2].map(|i| {
            sim.fill(&mut streams[i], &memory, 0..4, i as u8);
            sim.record(&mut streams[i])
        });
        events.iter().for_each(|event| sim.0.synchronize(event).unwrap());
        sim.first_byte(&memory)
    };
    let winners: Vec<_> = (0..30).map(winner).collect();
    assert_eq!(winners.iter().collect::<HashSet<_>>().len(), 3);
    assert_eq!(winners, (0..30).map(winner).collect::<Vec<_>>());
}

#[test]
fn a_stall_lets_through_what_it_is_told_to() {
    let sim = Sim::new();
    let ([mut stream], memory) = (sim.streams(), sim.memory());
    let stall = sim.0.controller().stall(StreamKind::Peer);
    let events = [1, 2, 3].map(|byte| {
        sim.fill(&mut stream, &memory, 0..4, byte);
        sim.record(&mut stream)
    });
    stall.allow(2);
    sim.0.synchronize(&events[1]).unwrap();
    assert!((0..200).all(|_| !sim.0.poll(&events[2]).unwrap()));
    std::thread::scope(|scope| {
        scope.spawn(|| sim.0.synchronize(&events[2]).unwrap());
        stall.release();
    });
    assert_eq!(sim.first_byte(&memory), 3);
}

#[test]
fn limits_refuse_and_freeing_makes_room() {
    let sim = Sim::with(SimOptions::default().with_memory(2048));
    let full = || matches!(sim.0.allocate(1, MemorySpace::DEVICE), Err(Error::OutOfMemory { .. }));
    let (first, _second) = (sim.memory(), sim.memory());
    assert!(full());
    drop(first);
    assert!(!full());
    sim.0.controller().set_memory_limit(1000);
    assert!(full());
    sim.0.controller().set_host_memory_limit(256);
    assert!(sim.0.allocate_staging(512, Direction::Upload).is_err());
    assert_eq!(sim.0.controller().stats().peak_device_bytes, 2048);
}

#[test]
fn a_fault_strikes_the_call_that_it_names_once() {
    let sim = Sim::new();
    sim.0.controller().inject(Fault::error().on(Call::Allocate).after(2));
    let _other_calls = sim.streams::<3>();
    let results = [(); 4].map(|()| sim.0.allocate(8, MemorySpace::DEVICE).is_ok());
    assert_eq!(results, [true, true, false, true]);
    let stats = sim.0.controller().stats();
    assert_eq!((stats.calls(Call::Allocate), stats.total_calls(), stats.faults), (4, 7, 1));
}

#[test]
fn a_failed_poll_is_told_only_when_the_work_has_ended() {
    let sim = Sim::new();
    let ([mut stream], memory) = (sim.streams(), sim.memory());
    let stall = sim.0.controller().stall_all();
    sim.fill(&mut stream, &memory, 0..4, 1);
    let event = sim.record(&mut stream);
    sim.0.controller().inject(Fault::error().on(Call::Poll));
    assert!(!sim.0.poll(&event).unwrap());
    stall.release();
    assert!(sim.0.synchronize(&event).is_err() && sim.0.poll(&event).is_err());
    assert_eq!((sim.first_byte(&memory), sim.found()), (1, vec![]));
}

#[test]
fn loss_ends_every_wait_and_all_work() {
    let sim = Sim::new();
    let ([mut stream], memory) = (sim.streams(), sim.memory());
    let _stall = sim.0.controller().stall_all();
    sim.fill(&mut stream, &memory, 0..4, 1);
    let event = sim.record(&mut stream);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| sim.0.synchronize(&event));
        let blocked = |stats: &tensorferry_sim::Stats| stats.calls(Call::Synchronize) == 1;
        assert!(sim.0.controller().wait_until(crate::support::PATIENCE, blocked));
        sim.0.controller().lose_device();
        assert!(matches!(waiter.join().unwrap(), Err(Error::DeviceLost { .. })));
    });
    assert!(matches!(sim.0.record(&mut stream), Err(Error::DeviceLost { .. })));
    drop((stream, memory));
    assert_eq!(sim.found(), []);
}
