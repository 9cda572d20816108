//! The ways to learn that work has ended: polling, waiting, awaiting and callbacks.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use tensorferry_core::{Event, StreamId};

use super::cases;
use super::expect::{downloads, poisoned, refused, same, same_value, waits};
use super::rig::Rig;
use super::values::{failed, on};
use crate::verdict::{Step, Stop, ensure};

cases! {
    O7 Each work_ends_with_no_further_call,
    O7 Once waits_and_polls_do_not_block_on_held_work,
    O7 Once callbacks_run_once_and_stop_nothing,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The least executor there is: it polls only when woken.
pub(super) fn block_on<T>(future: impl IntoFuture<Output = T>) -> T {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future.into_future());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

/// What a callback sends.
pub(super) fn receive<T>(receiver: &mpsc::Receiver<T>) -> Step<T> {
    receiver.recv().map_err(|_| Stop::fail("a callback was dropped without being run").under("O7"))
}

fn work_ends_with_no_further_call(rig: &Rig) -> Step {
    let device = rig.open()?;
    for text in ["u8[16]", "u8[300000]"] {
        let value = rig.value(0, text)?;
        let start = || device.upload(&value)?.duplicate()?.download();
        same_value("an awaited download", &block_on(start()?)?, &value)?;
        let polled = start()?;
        while !polled.event().is_complete() {
            thread::yield_now();
        }
        same_value("a polled download", &polled.wait()?, &value)?;
        let (sender, receiver) = mpsc::channel();
        start()?.on_done(move |result| _ = sender.send(result));
        same_value("a download in a callback", &receive(&receiver)??, &value)?;
        start()?.event().wait_timeout(Duration::MAX)?;
    }
    Ok(())
}

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

fn waits_and_polls_do_not_block_on_held_work(rig: &Rig) -> Step {
    let device = rig.open()?;
    let (buffer, value) = rig.put(&device, 0, "f32[100]")?;
    let hold = device.hold([StreamId::download(0)])?;
    let mut held = buffer.download_with(&on(StreamId::download(0)))?;
    for timeout in [Duration::ZERO, Duration::from_millis(2)] {
        refused!(held.event().wait_timeout(timeout), TimedOut);
    }
    // A future that moves to another task must wake that one.
    let (sender, woken) = mpsc::channel();
    for waker in [Waker::noop(), &Waker::from(Arc::new(Signal(sender)))] {
        let polled = pin!(&mut held).poll(&mut Context::from_waker(waker));
        ensure!(polled.is_pending(), "a held download was ready");
    }
    let other = buffer.download_with(&on(StreamId::download(1)))?;
    same_value("a download beside a held one", &block_on(other)?, &value)?;
    let all = Event::all([held.event(), &buffer.ready(), &Event::ready()]);
    waits("a join with a held event", &all)?;
    drop(hold);
    receive(&woken)?;
    same_value("a download that had timed out", &block_on(held)?, &value)?;
    block_on(all)?;
    poisoned("an awaited failure", block_on(failed(&device, "u8[1]")?.ready()))
}

fn callbacks_run_once_and_stop_nothing(rig: &Rig) -> Step {
    let device = rig.open()?;
    let hold = device.hold(device.streams())?;
    let (buffer, value) = rig.put(&device, 0, "f32[100]")?;
    let event = buffer.ready();
    let (entered, blocked) = mpsc::channel();
    let mut gates = Vec::new();
    for _ in 0..4 {
        let ((gate, opened), entered) = (mpsc::channel::<()>(), entered.clone());
        gates.push(gate);
        event.on_done(move |_| _ = (entered.send(()), opened.recv()));
        // Unlike `panic!`, this prints nothing.
        event.on_done(|_| std::panic::resume_unwind(Box::new(())));
    }
    let (sender, reports) = mpsc::channel();
    let (inner, user) = (sender.clone(), buffer.clone());
    event.on_done(move |outcome| {
        let copy = outcome.and_then(|()| user.duplicate()?.download()?.wait());
        _ = inner.send((thread::current().id(), copy));
    });
    ensure!(blocked.try_recv().is_err(), "a callback ran before its event");
    drop(hold);
    gates.iter().try_for_each(|_| receive(&blocked))?;
    downloads(&buffer.duplicate()?, &value)?;
    // One for an event that is long over.
    let done = buffer.download()?;
    done.event().wait()?;
    done.on_done(move |copy| _ = sender.send((thread::current().id(), copy)));
    let reports: Vec<_> = reports.iter().collect();
    same("the number of callbacks that reported", reports.len(), 2)?;
    for (thread, copy) in reports {
        ensure!(thread != thread::current().id(), "a callback ran on the caller's thread");
        same_value("a value from a callback", &copy?, &value)?;
    }
    let (sender, failure) = mpsc::channel();
    failed(&device, "u8[1]")?.download()?.on_done(move |result| _ = sender.send(result));
    poisoned("a callback's outcome", receive(&failure)?)
}
