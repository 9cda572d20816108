//! The conformance suite, on up to two GPUs.

use tensorferry_conformance::{Outcome, RunOptions, Suite, Target};
use tensorferry_cuda::CudaBackend;

use crate::stand_in::{self, Gate};

pub(crate) fn whole_suite() -> crate::Outcome {
    let gpus = tensorferry_cuda::devices()?.len().min(2);
    let mut target = Target::new("cuda", CudaBackend::new).with_ordinals(0..gpus);
    if stand_in::is_loaded() {
        target = target
            .with_sparse_memory()
            .with_gate(Gate::close)
            .with_check(|_| stand_in::take_misuse());
    }
    let options = RunOptions::from_env()?.with_required("cuda");
    let results = Suite::new().with_target(target).run(&options, |progress| {
        let result = progress.result;
        if let Some(reason) = result.reason() {
            println!("{:?}: {} {}: {reason}", result.outcome(), result.device(), result.case());
        }
    });
    let [passed, skipped, failed] = [Outcome::Passed, Outcome::Skipped, Outcome::Failed]
        .map(|outcome| results.iter().filter(|result| result.outcome() == outcome).count());
    println!("conformance: {passed} passed, {skipped} skipped, {failed} failed");
    assert!(passed > 0 && failed == 0);
    Ok(())
}
