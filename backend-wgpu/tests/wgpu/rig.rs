//! A device of the test's own, as a user would have, and the messages that it raises.

use std::sync::{Arc, LazyLock, Mutex};

use tensorferry_core::{ArrayShape, Device, ElementType, Error, Result};
use tensorferry_wgpu::interop::wgpu31::{self, wgpu};
use wgpu::BufferUsages;

pub(crate) const COPIES: BufferUsages = BufferUsages::COPY_SRC.union(BufferUsages::COPY_DST);

/// With the driver's validation layer, where one is installed.
static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
    let descriptor = wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::VALIDATION,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    wgpu::Instance::new(descriptor.with_env())
});

pub(crate) struct Rig {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) gpu: Device,
    pub(crate) portable: bool,
    /// What has reached the user's error handler.
    pub(crate) uncaptured: Arc<Mutex<Vec<String>>>,
}

impl Rig {
    pub(crate) fn new(portable: bool) -> Result<Self> {
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let adapter =
            pollster::block_on(INSTANCE.request_adapter(&options)).map_err(Error::other)?;
        let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))
            .map_err(Error::other)?;
        let uncaptured = Arc::<Mutex<Vec<String>>>::default();
        let sink = uncaptured.clone();
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            sink.lock().unwrap().push(error.to_string());
        }));
        let gpu = Device::new(wgpu31::builder(&device, &queue).portable(portable).open()?)?;
        Ok(Self { device, queue, gpu, portable, uncaptured })
    }

    pub(crate) fn finish(self) {
        _ = self.gpu.synchronize();
        assert_eq!(*self.uncaptured.lock().unwrap(), [""; 0]);
    }

    pub(crate) fn buffer(&self, size: u64, usage: BufferUsages) -> wgpu::Buffer {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.device.create_buffer(&descriptor)
    }

    /// Reads whole words with plain wgpu.
    pub(crate) fn read(&self, buffer: &wgpu::Buffer, offset: u64, len: u64) -> Vec<u8> {
        let readback = self.buffer(len, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, offset, &readback, 0, len);
        self.queue.submit([encoder.finish()]);
        readback.map_async(wgpu::MapMode::Read, .., Result::unwrap);
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        readback.get_mapped_range(..).unwrap().to_vec()
    }
}

pub(crate) fn bytes(len: u64) -> ArrayShape {
    ArrayShape::new(ElementType::U8, [len]).unwrap()
}

/// Bytes with no short period.
pub(crate) fn pattern(seed: u32, len: usize) -> Vec<u8> {
    (0..len as u32).map(|i| ((i ^ (seed << 24)).wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
}

/// Asserts that `result` is an error whose message has `words` in it.
#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Starts keeping what the driver's validation layer reports, which wgpu passes to its log.
pub(crate) fn collect_errors() {
    struct Collector;
    impl log::Log for Collector {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            let message = record.args().to_string();
            // Older layers do not know WGSL, which wgpu's debug builds name as a shader's source.
            if message.starts_with("VALIDATION") && !message.contains("source language operand") {
                ERRORS.lock().unwrap().push(message);
            }
        }
        fn flush(&self) {}
    }
    log::set_logger(&Collector).unwrap();
    log::set_max_level(log::LevelFilter::Error);
}

pub(crate) fn take_errors() -> Vec<String> {
    std::mem::take(&mut ERRORS.lock().unwrap())
}
