//! Finding and opening devices by name.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use crate::backend::Backend;
use crate::{Device, DeviceInfo, DeviceKind, DeviceOptions, Error, Result, WeakDevice};

/// The backends of this crate, each of which is also a feature.
const BUILT_IN: [&str; 5] = ["cpu", "cuda", "vulkan", "wgpu", "sim"];

/// What [`devices`] found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Inventory {
    /// The devices, backend by backend. One GPU appears under each backend that reaches it.
    pub devices: Vec<DeviceInfo>,
    /// The backends that are compiled in and have no device.
    pub unavailable: Vec<Unavailable>,
}

/// Why a backend has no device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unavailable {
    /// The backend's name, such as `cuda`.
    pub backend: String,
    /// The cause, for people.
    pub reason: String,
}

struct Provider {
    name: String,
    list: Box<dyn Fn() -> Result<Vec<DeviceInfo>> + Send + Sync>,
    open: Box<dyn Fn(usize, DeviceOptions) -> Result<Device> + Send + Sync>,
    /// Guards the shared devices by ordinal. A device is opened, and dropped, outside it.
    shared: Mutex<HashMap<usize, WeakDevice>>,
}

/// Guards the list of backends. No other lock is taken under it.
static PROVIDERS: LazyLock<Mutex<Vec<Arc<Provider>>>> = LazyLock::new(|| {
    Mutex::new(vec![
        #[cfg(feature = "cpu")]
        Provider::new("cpu", crate::cpu::devices, crate::cpu::CpuBackend::new),
        #[cfg(feature = "cuda")]
        Provider::new("cuda", crate::cuda::devices, crate::cuda::CudaBackend::new),
        #[cfg(feature = "vulkan")]
        Provider::new("vulkan", crate::vulkan::devices, crate::vulkan::VulkanBackend::new),
        #[cfg(feature = "wgpu")]
        Provider::new("wgpu", crate::wgpu::devices, crate::wgpu::WgpuBackend::new),
        #[cfg(feature = "sim")]
        Provider::new("sim", crate::sim::devices, crate::sim::SimBackend::new),
    ])
});

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn providers() -> Vec<Arc<Provider>> {
    lock(&PROVIDERS).clone()
}

impl Provider {
    fn new<B: Backend>(
        name: &str,
        list: impl Fn() -> Result<Vec<DeviceInfo>> + Send + Sync + 'static,
        open: impl Fn(usize) -> Result<B> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let open = Box::new(move |ordinal, options| Device::with_options(open(ordinal)?, options));
        Arc::new(Self {
            name: name.to_owned(),
            list: Box::new(list),
            open,
            shared: Mutex::default(),
        })
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let (name, devices) = (&self.name, (self.list)()?);
        let opens = |id: &str| find(id).is_ok_and(|(provider, _)| provider.name == *name);
        match devices.iter().map(DeviceInfo::id).find(|id| !opens(id)) {
            Some(id) => {
                Err(Error::invalid(format!("it lists {id:?}, but its ids must be {name}:N")))
            }
            None => Ok(devices),
        }
    }
}

/// Adds a backend from another crate, so that [`devices`] lists it and [`open`] finds `name:N`.
///
/// `list` describes the devices, or says why there are none. `open` makes the one with an ordinal.
/// Each listed id must be `name:N`, since that is what users and [`open_default`] then open.
/// The name is made of lower-case letters, digits, `-` and `_`. It must not be registered already,
/// nor be `cpu`, `cuda`, `vulkan`, `wgpu` or `sim`. Backends that later releases add will yield to it.
pub fn register<B: Backend>(
    name: &str,
    list: impl Fn() -> Result<Vec<DeviceInfo>> + Send + Sync + 'static,
    open: impl Fn(usize) -> Result<B> + Send + Sync + 'static,
) -> Result<()> {
    if name.is_empty()
        || !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
    {
        return Err(Error::invalid(format!(
            "{name:?} is no backend name: use lower-case letters, digits, `-` and `_`"
        )));
    }
    let mut providers = lock(&PROVIDERS);
    if BUILT_IN.contains(&name) || providers.iter().any(|provider| provider.name == name) {
        return Err(Error::invalid(format!("there is already a backend named {name}")));
    }
    providers.push(Provider::new(name, list, open));
    Ok(())
}

/// Lists the devices of every backend, and why a backend has none. This loads the drivers.
pub fn devices() -> Inventory {
    let mut inventory = Inventory::default();
    for provider in providers() {
        let reason = match provider.devices() {
            Ok(devices) if devices.is_empty() => "no device was found".to_owned(),
            Ok(devices) => {
                inventory.devices.extend(devices);
                continue;
            }
            Err(Error::Unavailable { reason, .. }) => reason,
            Err(error) => error.to_string(),
        };
        inventory.unavailable.push(Unavailable { backend: provider.name.clone(), reason });
    }
    inventory
}

/// Opens a device by a name such as `cuda:0`; `cuda` alone means that too.
///
/// A name gives the same device for as long as a handle or a buffer of it lives and it is not lost.
pub fn open(name: &str) -> Result<Device> {
    let (provider, ordinal) = find(name)?;
    let known = lock(&provider.shared).get(&ordinal).and_then(WeakDevice::upgrade);
    if let Some(device) = known {
        return Ok(device);
    }
    let opened = (provider.open)(ordinal, DeviceOptions::new())?;
    let mut shared = lock(&provider.shared);
    // Another thread may have been quicker.
    let device =
        shared.get(&ordinal).and_then(WeakDevice::upgrade).unwrap_or_else(|| opened.clone());
    shared.insert(ordinal, device.downgrade());
    Ok(device)
}

/// Opens a device that is distinct from every other, with its own streams and pools.
pub fn open_with(name: &str, options: DeviceOptions) -> Result<Device> {
    let (provider, ordinal) = find(name)?;
    (provider.open)(ordinal, options)
}

/// Opens a discrete GPU, or else an integrated one, or else the CPU; never a software GPU. Among
/// equals, CUDA comes before Vulkan, and Vulkan before wgpu.
pub fn open_default() -> Result<Device> {
    let mut found = Vec::new();
    let first_of = |found: &[DeviceInfo], kind| {
        found.iter().filter(|info| info.kind() == kind).find_map(|info| open(info.id()).ok())
    };
    for provider in providers() {
        let devices = provider.devices().unwrap_or_default();
        // Returning here spares loading the remaining drivers.
        if let Some(device) = first_of(&devices, DeviceKind::DiscreteGpu) {
            return Ok(device);
        }
        found.extend(devices);
    }
    let device =
        first_of(&found, DeviceKind::IntegratedGpu).or_else(|| first_of(&found, DeviceKind::Host));
    device.ok_or_else(|| {
        Error::unavailable("a default device", "no GPU was found, and the `cpu` feature is off")
    })
}

fn find(name: &str) -> Result<(Arc<Provider>, usize)> {
    let (backend, ordinal) = name.split_once(':').unwrap_or((name, "0"));
    let providers = providers();
    let Some(provider) = providers.iter().find(|provider| provider.name == backend) else {
        if BUILT_IN.contains(&backend) {
            return Err(Error::unavailable(
                name.escape_debug(),
                format_args!("this program was built without the `{backend}` feature"),
            ));
        }
        let names: Vec<_> = providers.iter().map(|provider| provider.name.as_str()).collect();
        if names.is_empty() {
            let reason = "this program has no backend; turn on a feature such as `cpu`";
            return Err(Error::unavailable(name.escape_debug(), reason));
        }
        return Err(Error::invalid(format!(
            "unknown device {name:?}: the backends are {}, and a name looks like {}:0",
            names.join(", "),
            names[0]
        )));
    };
    match ordinal.parse() {
        Ok(number) if !ordinal.starts_with('+') => Ok((provider.clone(), number)),
        _ => Err(Error::invalid(format!("unknown device {name:?}: a name looks like {backend}:0"))),
    }
}
