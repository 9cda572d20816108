//! The cases that call a `Backend` directly, one file for each subject.
//!
//! Rules B1 to B19 are stated in `docs/writing-a-backend.md`.

mod copies;
mod describe;
mod errors;
mod events;
mod host_access;
mod lifetimes;
mod memory;
mod order;
mod peers;
mod rig;
mod spans;
mod staging;
mod stall;

use std::sync::Arc;

use tensorferry_core::backend::Backend;

use crate::job::Job;
use crate::target::Slot;
use crate::verdict::Step;
use rig::Rig;

struct Case<B: Backend> {
    name: &'static str,
    rule: &'static str,
    /// Skips if the device or the run lacks something. A case does not skip after this.
    needs: fn(&Rig<B>) -> Step,
    run: fn(&Rig<B>) -> Step,
}

/// Lists cases as `RULE function`, each followed by `if needs` where it can skip.
macro_rules! cases {
    ($($rule:ident $run:ident $(if $needs:expr)?),+ $(,)?) => {
        pub(super) fn cases<B: Backend>() -> Vec<super::Case<B>> {
            vec![$(super::Case {
                name: stringify!($run),
                rule: stringify!($rule),
                needs: |_rig| { $($needs(_rig)?;)? Ok(()) },
                run: $run,
            }),+]
        }
    };
}
use cases;

/// The cases for one device. `siblings` are the other devices of its target.
pub(crate) fn jobs<B: Backend>(slot: &Arc<Slot<B>>, siblings: &[Arc<Slot<B>>]) -> Vec<Job> {
    let subjects = [
        ("describe", describe::cases()),
        ("copies", copies::cases()),
        ("memory", memory::cases()),
        ("staging", staging::cases()),
        ("streams", order::cases()),
        ("events", events::cases()),
        ("host_access", host_access::cases()),
        ("errors", errors::cases()),
        ("lifetimes", lifetimes::cases()),
    ];
    let job = |subject, Case { name, rule, needs, run }| {
        let (device, slot) = (slot.id.clone(), slot.clone());
        let body = Arc::new(move |context: &_| {
            Rig::with(&slot, context, |rig| {
                needs(rig)?;
                if rig.context.probing { Ok(()) } else { run(rig) }
            })
        });
        Job { device, subject, name: name.into(), rule, body }
    };
    subjects
        .into_iter()
        .flat_map(|(subject, cases)| cases.into_iter().map(move |case| job(subject, case)))
        .chain(peers::jobs(slot, siblings))
        .collect()
}
