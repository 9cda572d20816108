//! Shows that the validation which guards the other tests is awake.

use tensorferry_conformance::interop::libtest_mimic08::libtest_mimic::Trial;
use tensorferry_vulkan::interop::ash038::{Handles, Span};

use crate::rig::{self, Outcome, trial_unless};
use crate::user::{self, OwnBuffer, Submission};

pub(crate) fn trials() -> Vec<Trial> {
    // Without the layer this shows as ignored, which says that the other tests ran unchecked.
    let name = "validation::a_missing_barrier_is_reported";
    vec![trial_unless(name, rig::no_validation, a_missing_barrier_is_reported)]
}

fn a_missing_barrier_is_reported() -> Outcome {
    let handles = Handles::new(&rig::open(0)?);
    let own = OwnBuffer::new(&handles, 768);
    let [a, b, c] = [0, 256, 512].map(|offset| Span::new(own.raw, offset, 256));
    drop(Submission::new(&handles, &[], |device, commands| {
        user::copy(device, commands, &a, &b);
        user::copy(device, commands, &b, &c);
    }));
    let messages = rig::messages();
    assert!(!messages.is_empty());
    assert!(messages.iter().all(|text| text.contains("READ-AFTER-WRITE")), "{messages:?}");
    Ok(())
}
