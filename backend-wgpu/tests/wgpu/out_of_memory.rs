//! Makes a software driver run out of memory, by capping the process's address space.

use tensorferry_conformance::interop::libtest_mimic08::libtest_mimic::Trial;
use tensorferry_core::backend::{Backend, Direction};
use tensorferry_core::{Device, DeviceKind, Error, MemorySpace, Result};
use tensorferry_wgpu::WgpuBackend;

const GIB: u64 = 1 << 30;

/// It is skipped where there is no software driver.
pub(crate) fn trial(name: &str, portable: bool) -> Trial {
    let devices = tensorferry_wgpu::devices().unwrap_or_default();
    let software = devices.iter().position(|info| info.kind() == DeviceKind::SoftwareGpu);
    let name = format!("{name}:{}::failures::a_full_device_recovers", software.unwrap_or(0));
    let run = move || Ok(a_full_device_recovers(software.ok_or("no software driver")?, portable)?);
    Trial::test(name, run).with_ignored_flag(software.is_none())
}

fn a_full_device_recovers(ordinal: usize, portable: bool) -> Result<()> {
    let backend = WgpuBackend::builder(ordinal).portable(portable).open()?;
    let errors = with_room(GIB / 2, || {
        let memory = backend.allocate(GIB, MemorySpace::DEVICE).err();
        [memory, backend.allocate_staging(GIB as usize, Direction::Download).err()]
    });
    for error in errors {
        assert!(matches!(error, Some(Error::OutOfMemory { requested: GIB, .. })), "{error:?}");
    }
    backend.allocate(GIB, MemorySpace::DEVICE)?;
    assert_eq!(Device::new(backend)?.upload(&[1u8, 2, 3])?.to_vec::<u8>()?, [1, 2, 3]);
    Ok(())
}

/// Runs `code` while the address space can grow by only `bytes`.
fn with_room<T>(bytes: u64, code: impl FnOnce() -> T) -> T {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
    let kib: u64 = size.trim_end_matches("kB").trim().parse().unwrap();
    let mut usual = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live value.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut usual) }, 0);
    // SAFETY: as above.
    let set = |limit| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    set(libc::rlimit { rlim_cur: (kib * 1024 + bytes) as _, ..usual });
    let result = code();
    set(usual);
    result
}
