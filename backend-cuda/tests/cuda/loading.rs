//! Finding the driver, and the reasons given when that fails.

use tensorferry_core::Error;
use tensorferry_core::backend::{Backend, StreamKind};
use tensorferry_cuda::{CudaBackend, devices};

use crate::{Outcome, stand_in};

/// Both ways in must give the reason.
fn assert_unavailable(words: &str) -> Outcome {
    for error in [devices().unwrap_err(), CudaBackend::new(0).unwrap_err()] {
        assert!(matches!(error, Error::Unavailable { .. }), "{error:?}");
        assert!(error.to_string().contains(words), "{error}");
    }
    Ok(())
}

pub(crate) fn no_driver_is_explained() -> Outcome {
    assert_unavailable("the NVIDIA driver was not found").and(assert_unavailable("libcuda.so.1"))
}

pub(crate) fn a_missing_symbol_is_named() -> Outcome {
    assert_unavailable("the NVIDIA driver has no cuMemcpyPeerAsync")
}

pub(crate) fn a_stub_is_explained() -> Outcome {
    stand_in::fail("*", 34);
    assert_unavailable("a toolkit's stub")
}

pub(crate) fn no_gpu_is_explained() -> Outcome {
    stand_in::fail("cuInit", 100);
    assert_unavailable("found no GPU")
}

pub(crate) fn an_unknown_code_is_reported() -> Outcome {
    stand_in::fail("cuDeviceGetName", 54321);
    assert_unavailable("cuDeviceGetName: unknown error (error 54321)")
}

pub(crate) fn a_missing_ordinal_is_explained() -> Outcome {
    let count = devices()?.len();
    for ordinal in [count, usize::MAX / 2 + 1, usize::MAX] {
        let expected =
            format!("cuda:{ordinal} is not available: the last GPU is cuda:{}", count - 1);
        assert_eq!(CudaBackend::new(ordinal).unwrap_err().to_string(), expected);
    }
    Ok(())
}

pub(crate) fn listing_makes_no_context() -> Outcome {
    let listed = devices()?;
    assert_eq!(listed.iter().map(|info| info.id()).collect::<Vec<_>>(), ["cuda:0", "cuda:1"]);
    assert_eq!(stand_in::calls("cuDevicePrimaryCtxRetain"), 0);
    assert_eq!(listed[1], CudaBackend::new(1)?.describe());
    assert_eq!(listed[1].description(), "Stand-in driver (not a GPU)");
    Ok(())
}

pub(crate) fn a_child_forked_before_first_use_opens_the_gpu() -> Outcome {
    assert_eq!(in_fork(|| CudaBackend::new(0).is_ok()), Some(true));
    Ok(())
}

pub(crate) fn a_child_forked_after_use_gets_an_error() -> Outcome {
    let gpu = CudaBackend::new(0)?;
    let blames_fork = |error: Error| error.to_string().contains("fork");
    let both_fail = || {
        gpu.create_stream(StreamKind::Upload).is_err_and(blames_fork)
            && CudaBackend::new(1).is_err_and(blames_fork)
    };
    assert_eq!(in_fork(both_fail), Some(true));
    Ok(())
}

/// The answer of `question` in a forked child, or `None` if a signal ended that.
#[cfg(unix)]
pub(crate) fn in_fork(question: impl FnOnce() -> bool) -> Option<bool> {
    // SAFETY: the cases that fork have one thread, and the child never returns from here.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::_exit(i32::from(!question()));
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        libc::WIFEXITED(status).then_some(libc::WEXITSTATUS(status) == 0)
    }
}

#[cfg(not(unix))]
pub(crate) fn in_fork(_: impl FnOnce() -> bool) -> Option<bool> {
    unreachable!("cases on the stand-in run on Linux alone")
}
