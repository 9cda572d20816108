//! A link that a backend claims between two of its devices carries data.

use std::sync::Arc;

use tensorferry_core::backend::{Backend, Place, StreamKind};

use super::rig::{MIB, Rig};
use super::spans::{Span, batch, judge, small_spans};
use crate::job::{Context, Job};
use crate::target::Slot;
use crate::verdict::{Step, Stop, ensure, skip_unless};

pub(super) fn jobs<B: Backend>(slot: &Arc<Slot<B>>, siblings: &[Arc<Slot<B>>]) -> Vec<Job> {
    let job =
        |name, body| Job { device: slot.id.clone(), subject: "peers", name, rule: "B19", body };
    if siblings.is_empty() {
        let reason = "needs two devices: see `Target::with_ordinals`";
        return vec![job("link_carries_data".into(), Arc::new(move |_| Err(Stop::skip(reason))))];
    }
    let pair = |other: &Arc<Slot<B>>| {
        let (from, to) = (slot.clone(), other.clone());
        let body = move |context: &Context| {
            Rig::with(&from, context, |from| Rig::with(&to, context, |to| link(from, to)))
        };
        job(format!("link_carries_data_to_{}", other.id), Arc::new(body))
    };
    siblings.iter().map(pair).collect()
}

fn link<B: Backend>(from: &Rig<B>, to: &Rig<B>) -> Step {
    skip_unless(from.backend.connect_peer(to.backend)?, "the devices have no direct link")?;
    if from.context.probing {
        return Ok(());
    }
    ensure!(
        from.backend.connect_peer(to.backend)?,
        "connecting a second time says there is no link"
    );
    let (mut spans, size) = small_spans();
    spans.push(Span { src: 3, dst: size, len: MIB - size });
    let (source, before) = (from.pattern(0, MIB), from.pattern(1, MIB));
    for (owner, side) in [(from, "source"), (to, "destination")] {
        let (src, dst) = (from.memory_with(&source)?, to.memory_with(&before)?);
        let batch = batch::<B>(&spans, |o| Place::Memory(&src, o), |o| Place::Memory(&dst, o));
        // An inner rig, so that the stream has drained before either device's memory goes.
        Rig::on(owner.backend, owner.slot, owner.context, |owner| {
            let mut stream = owner.stream(StreamKind::Peer)?;
            let stall = owner.stall(&mut stream)?;
            // SAFETY: the devices are connected, both allocations are idle, and the spans fit.
            unsafe { owner.backend.copy_peer(&mut stream, from.backend, to.backend, &batch) }?;
            let event = owner.record(&mut stream)?;
            let fault = "a peer copy's event completed while its stream was stalled";
            owner.expect_held_back(stall, &event, fault)?;
            Ok(owner.backend.synchronize(&event)?)
        })?;
        let what = format!("a peer copy on the {side}'s stream");
        judge(&what, &source, &before, &spans, &to.read(&dst, 0, MIB)?, ["B19"; 2])?;
    }
    Ok(())
}
