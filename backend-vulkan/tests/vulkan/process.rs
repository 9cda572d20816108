//! What needs a process of its own: missing parts of Vulkan, the environment, and exit.

use std::process::{Command, ExitCode};
use std::sync::{Arc, Barrier};

use tensorferry_conformance::interop::libtest_mimic08::libtest_mimic::Trial;
use tensorferry_vulkan::VulkanBackend;

use crate::rig::{self, Outcome, trial, trial_unless};

const ROLE: &str = "TENSORFERRY_VULKAN_TEST_CHILD";
const VALIDATION: &str = "TENSORFERRY_VULKAN_VALIDATION";

pub(crate) fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("process::a_missing_driver_is_named", a_missing_driver_is_named),
        trial("process::a_missing_layer_is_named", a_missing_layer_is_named),
        trial("process::a_missing_ordinal_is_named", a_missing_ordinal_is_named),
        trial("process::exit_is_clean_while_threads_work", || exits_cleanly("busy")),
        trial("process::exit_is_clean_while_devices_close", || exits_cleanly("closing")),
        trial_unless("process::the_environment_validates", rig::no_validation, || {
            assert_eq!(child("open", &[(VALIDATION, "1")])?, "validated: true");
            assert_eq!(child("open", &[(VALIDATION, "0")])?, "validated: false");
            Ok(())
        }),
    ];
    if cfg!(target_os = "linux") {
        let name = "process::a_missing_loader_is_named";
        trials.push(Trial::test(name, || Ok(a_missing_loader_is_named()?)));
    }
    trials
}

/// Plays the part that a test has asked of this process, if one has.
pub(crate) fn run_as_child() -> Option<ExitCode> {
    match std::env::var(ROLE).ok()?.as_str() {
        "open" => match tensorferry_vulkan::devices().and_then(|_| VulkanBackend::new(0)) {
            Ok(backend) => print!("validated: {}", backend.validation_log().is_some()),
            Err(error) => print!("{error}"),
        },
        role => exit_under_load(role == "busy"),
    }
    Some(ExitCode::SUCCESS)
}

/// Opens devices on several threads at once, and returns while they are busy or being dropped.
fn exit_under_load(busy: bool) {
    const THREADS: usize = 4;
    let barrier = Arc::new(Barrier::new(THREADS + 1));
    for seed in 0..THREADS as u32 {
        let barrier = barrier.clone();
        std::thread::spawn(move || {
            barrier.wait();
            let data: Vec<u32> = (seed..).take(1 << 18).collect();
            let gpu = VulkanBackend::new(0).and_then(rig::staged);
            let round_trip =
                || gpu.as_ref().map_err(Clone::clone)?.upload(&data[..])?.to_vec::<u32>();
            match round_trip() {
                Ok(found) => print!("{}", found == data),
                Err(error) => print!("{error}"),
            }
            barrier.wait();
            while busy && round_trip().is_ok() {}
        });
    }
    barrier.wait();
    barrier.wait();
}

/// Runs this program in `role`, and returns what it printed.
fn child(role: &str, variables: &[(&str, &str)]) -> Result<String, Box<dyn std::error::Error>> {
    let mut command = Command::new(std::env::current_exe()?);
    let output =
        command.env(ROLE, role).env_remove(VALIDATION).envs(variables.to_vec()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !errors.contains("panicked"), "{}: {errors}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

fn exits_cleanly(role: &str) -> Outcome {
    assert_eq!(child(role, &[])?, "true".repeat(4));
    Ok(())
}

fn a_missing_loader_is_named() -> Outcome {
    // The search for a library ends at the first file of its name, even an empty one.
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("libvulkan.so.1"), "")?;
    let said = child("open", &[("LD_LIBRARY_PATH", &folder.path().to_string_lossy())])?;
    assert!(said.starts_with("vulkan is not available: the Vulkan loader"), "{said}");
    assert!(said.contains("libvulkan1"), "{said}");
    Ok(())
}

fn a_missing_driver_is_named() -> Outcome {
    let folder = tempfile::tempdir()?;
    let none = folder.path().join("none.json").to_string_lossy().into_owned();
    let said = child("open", &[("VK_DRIVER_FILES", &none), ("VK_ICD_FILENAMES", &none)])?;
    assert!(said.contains("found no driver; install"), "{said}");
    Ok(())
}

fn a_missing_layer_is_named() -> Outcome {
    let folder = tempfile::tempdir()?;
    let said =
        child("open", &[("VK_LAYER_PATH", &folder.path().to_string_lossy()), (VALIDATION, "1")])?;
    assert!(said.contains("validation layer is missing; install"), "{said}");
    Ok(())
}

fn a_missing_ordinal_is_named() -> Outcome {
    let count = tensorferry_vulkan::devices()?.len();
    let said = rig::open(count).unwrap_err().to_string();
    let last = count - 1;
    assert_eq!(
        said,
        format!("vulkan:{count} is not available: the last Vulkan device is vulkan:{last}")
    );
    Ok(())
}
