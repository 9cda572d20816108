//! Runs one case in a child process that finds the chosen driver.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::Outcome;

const CASE: &str = "TENSORFERRY_CUDA_CASE";
const TIME_LIMIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Library {
    System,
    StandIn {
        hidden: &'static [&'static str],
    },
    /// Empty files under the driver's names, which also hide any that the machine has.
    Unloadable,
}

impl Library {
    pub(crate) const STAND_IN: Self = Self::without(&[]);

    pub(crate) const fn without(hidden: &'static [&'static str]) -> Self {
        Self::StandIn { hidden }
    }
}

/// The case that this process was started for, if it is a child.
pub(crate) fn case_to_run() -> Option<String> {
    env::var(CASE).ok()
}

pub(crate) fn run(name: &str, library: Library) -> Outcome {
    let mut command = Command::new(env::current_exe()?);
    let folder = tempfile::tempdir()?;
    let [versioned, bare] = ["libcuda.so.1", "libcuda.so"].map(|name| folder.path().join(name));
    match library {
        Library::System => {}
        Library::Unloadable => fs::write(&versioned, []).and(fs::write(&bare, []))?,
        Library::StandIn { hidden } => {
            fs::write(&versioned, stand_in_without(hidden)?)?;
            // cudarc tries the bare name first, and must not find the machine's own driver. The
            // cases that hide symbols do not use it, and show that the versioned name is enough.
            if hidden.is_empty() {
                fs::hard_link(&versioned, &bare)?;
            }
        }
    }
    if library != Library::System {
        command.env("LD_LIBRARY_PATH", folder.path());
    }
    // Many cases cause complaints on purpose, so those are shown only after a failure.
    let log = folder.path().join("stderr");
    let mut child = command.env(CASE, name).stderr(fs::File::create(&log)?).spawn()?;
    let failure = |what| Err(format!("{what}\n{}", fs::read_to_string(&log)?).into());
    let start = Instant::now();
    while start.elapsed() < TIME_LIMIT {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return failure(status.to_string()),
            None => thread::sleep(Duration::from_millis(10)),
        }
    }
    child.kill().and(child.wait())?;
    failure(format!("no end after {TIME_LIMIT:?}"))
}

/// The stand-in's file, with some exports misspelt so that the loader cannot find them.
fn stand_in_without(hidden: &[&str]) -> Result<Vec<u8>, String> {
    // Cargo builds it as a dependency of this test, into the same folder.
    let test = env::current_exe().map_err(|error| error.to_string())?;
    let path = test.with_file_name("libtensorferry_cuda_stand_in.so");
    let mut file = fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    for name in hidden {
        // The table of exported names is the first place in the file that has one.
        let entry = format!("\0{name}\0");
        let found = file.windows(entry.len()).position(|bytes| bytes == entry.as_bytes());
        file[found.ok_or(format!("the stand-in has no {name}"))? + 1] = b'_';
    }
    Ok(file)
}
