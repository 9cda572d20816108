//! Uploads through the wgpu and Vulkan backends, beside plain wgpu and `memcpy`.
//!
//! Each case is timed until its data is on the device, and is checked once beforehand.

use std::hint::black_box;
use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, Throughput};
use tensorferry_core::{Device, LiteralRef, Result};
use tensorferry_vulkan::VulkanBackend;
use tensorferry_wgpu::WgpuBackend;
use tensorferry_wgpu::interop::wgpu31::{self, wgpu};

const DENSE: usize = 64 << 20;
const LEAVES: usize = 10_000;
const LEAF: usize = 1 << 10;

fn main() -> Result<()> {
    let portable = WgpuBackend::builder(0).portable(true).open()?;
    let devices = [
        ("wgpu backend", Device::new(WgpuBackend::new(0)?)?),
        ("wgpu backend, portable", Device::new(portable)?),
        ("vulkan backend", Device::new(VulkanBackend::new(0)?)?),
    ];
    for (name, device) in &devices {
        println!("{name}: {}", device.info().description());
    }
    let plain = Plain::beside(&devices[0].1)?;
    let data: Vec<u8> =
        (0..DENSE as u32).map(|i| (i.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect();
    let mut criterion = Criterion::default().configure_from_args();

    let mut group = start(&mut criterion, "dense 64 MiB", &data);
    let buffer = plain.buffer(DENSE);
    group.bench_function("Queue::write_buffer", |bencher| {
        bencher.iter(|| {
            plain.queue.write_buffer(&buffer, 0, &data);
            plain.finish();
        });
    });
    uploads(group, &devices, &data, || Ok((&data).into()))?;

    let data = &data[..LEAVES * LEAF];
    let mut group = start(&mut criterion, "10,000 leaves of 1 KiB", data);
    group.bench_function("one wgpu buffer for each leaf", |bencher| {
        let upload = || {
            let leaf = |bytes| {
                let buffer = plain.buffer(LEAF);
                plain.queue.write_buffer(&buffer, 0, bytes);
                buffer
            };
            let buffers: Vec<_> = data.chunks(LEAF).map(leaf).collect();
            plain.finish();
            buffers
        };
        time_without_drop(bencher, upload);
    });
    uploads(group, &devices, data, || LiteralRef::tuple(data.chunks(LEAF)))?;

    criterion.final_summary();
    Ok(())
}

/// Starts a group with its limit: one `memcpy` between warm pages.
fn start<'a>(
    criterion: &'a mut Criterion,
    name: &str,
    data: &[u8],
) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Bytes(data.len() as u64));
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    let mut copy = data.to_vec();
    group.bench_function("memcpy", |bencher| {
        bencher.iter(|| black_box(&mut copy).copy_from_slice(black_box(data)));
    });
    group
}

/// Leaves out dropping the result, over which wgpu takes time that is quadratic in the buffers.
fn time_without_drop<T>(bencher: &mut criterion::Bencher<'_>, mut upload: impl FnMut() -> T) {
    bencher.iter_batched(|| (), |()| upload(), criterion::BatchSize::PerIteration);
}

/// Times whole uploads of `value`, whose bytes are `data`, with allocation included: once with the
/// drop too, and once without, as the peers are.
fn uploads<'a>(
    mut group: BenchmarkGroup<'_, WallTime>,
    devices: &[(&str, Device)],
    data: &[u8],
    value: impl Fn() -> Result<LiteralRef<'a>>,
) -> Result<()> {
    for (name, device) in devices {
        let upload = || {
            let buffer = device.upload(value()?)?;
            buffer.ready().wait().map(|()| buffer)
        };
        let back = upload()?.download()?.wait()?;
        let leaves = back.leaves().map(|leaf| leaf.as_bytes()).collect::<Result<Vec<_>>>()?;
        assert!(leaves.concat() == data, "the {name} changed the data");
        group.bench_function(*name, |bencher| bencher.iter(|| upload().expect("the upload works")));
        group.bench_function(format!("{name}, without the drop"), |bencher| {
            time_without_drop(bencher, || upload().expect("the upload works"));
        });
    }
    group.finish();
    Ok(())
}

/// wgpu as a program would use it alone: a device with the default settings.
struct Plain {
    device: wgpu::Device,
    queue: wgpu::Queue,
}

impl Plain {
    /// Opens the adapter that `ours` is on.
    fn beside(ours: &Device) -> Result<Self> {
        let wanted = wgpu31::device_and_queue(ours)?.0.adapter_info();
        let adapters = wgpu::Instance::default().enumerate_adapters(wanted.backend.into());
        let adapter = pollster::block_on(adapters).into_iter().find(|a| a.get_info() == wanted);
        let request = adapter.expect("the adapter is listed").request_device(&Default::default());
        let (device, queue) = pollster::block_on(request).expect("the adapter opens");
        Ok(Self { device, queue })
    }

    fn buffer(&self, size: usize) -> wgpu::Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: size as u64,
            usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        })
    }

    fn finish(&self) {
        self.queue.submit([]);
        self.device.poll(wgpu::PollType::wait_indefinitely()).expect("the queue drains");
    }
}
