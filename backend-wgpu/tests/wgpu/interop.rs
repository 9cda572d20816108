//! Kernels, adopted buffers, loans and events, on the user's own device.

use std::sync::mpsc;
use std::time::Duration;

use tensorferry_core::{
    BufferMut, BufferRef, Error, Event, Launch, LiteralRef, Region, Result, StreamId,
    TransferOptions,
};
use tensorferry_wgpu::interop::wgpu31::{self, Scope, wgpu};

use crate::Test;
use crate::rig::{COPIES, Rig, assert_refused, bytes, pattern};

macro_rules! tests {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test)),*] };
}
pub(crate) use tests;

pub(crate) const TESTS: &[Test] = tests![
    a_shader_reads_one_small_buffer_and_writes_another,
    a_kernel_follows_a_held_upload,
    a_kernel_sees_leaves_and_ranges_in_order,
    a_failed_kernel_fails_its_outputs_alone,
    an_adopted_buffer_takes_any_bytes,
    wgpu_keeps_what_we_wrote_to_an_untouched_buffer,
    unfit_buffers_are_refused,
    a_loan_outlives_its_buffer,
    an_exported_event_orders_the_users_work,
    scattered_bytes_match_a_model,
];

const DEFAULTS: &TransferOptions = &TransferOptions::new();
const PATIENCE: Duration = Duration::from_secs(60);

fn submit(launch: Launch<'_>, encode: impl FnOnce(&mut Scope<'_>) -> Result<()>) -> Result<Event> {
    // SAFETY: the kernels here keep to their operands.
    unsafe { wgpu31::launch(launch, |scope| Ok(encode(scope)?)) }
}

fn adopt(rig: &Rig, buffer: &wgpu::Buffer, offset: u64, len: u64) -> Result<BufferMut> {
    let ready = wgpu31::record_event(&rig.gpu)?;
    // SAFETY: the tests touch the bytes themselves only while no transfer does.
    unsafe { wgpu31::adopt_memory(&rig.gpu, buffer, offset, bytes(len), (), ready) }
}

/// Runs a shader that writes the complement of `input` to `output`.
fn invert(rig: &Rig, input: &BufferRef, output: &mut BufferMut) -> Result<Event> {
    const SHADER: &str = "
        @group(0) @binding(0) var<storage, read> input: array<u32>;
        @group(0) @binding(1) var<storage, read_write> output: array<u32>;
        @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
            output[id.x] = ~input[id.x];
        }";
    let source = wgpu::ShaderSource::Wgsl(SHADER.into());
    let pipeline = rig.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &rig
            .device
            .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    submit(rig.gpu.launch().read(input).write(output), |scope| {
        let bindings = scope.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[scope.inputs()[0].bind(0)?, scope.outputs()[0].bind(1)?],
        });
        let words = scope.outputs()[0].byte_size().div_ceil(4) as u32;
        let mut pass = scope.encoder().begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &bindings, &[]);
        pass.dispatch_workgroups(words, 1, 1);
        Ok(())
    })
}

fn inverted(data: &[u8]) -> Vec<u8> {
    data.iter().map(|byte| !byte).collect()
}

fn a_shader_reads_one_small_buffer_and_writes_another(rig: &Rig) -> Result<()> {
    let data = pattern(1, 1001);
    let input = rig.gpu.upload(&data)?;
    let fresh = rig.gpu.zeros(input.shape())?;
    let donated = rig.gpu.upload(pattern(2, 1001))?.try_into_mut().unwrap();
    for mut output in [fresh, donated] {
        invert(rig, &input, &mut output)?;
        assert_eq!(output.to_vec::<u8>()?, inverted(&data));
    }
    Ok(())
}

fn a_kernel_follows_a_held_upload(rig: &Rig) -> Result<()> {
    let data = pattern(3, 4096);
    let mut output = rig.gpu.zeros(&bytes(4096).into())?;
    let hold = rig.gpu.hold([StreamId::upload(0)])?;
    let input =
        rig.gpu.upload_with(data.clone(), &TransferOptions::new().stream(StreamId::upload(0)))?;
    assert!(!input.ready().is_complete());
    std::thread::scope(|threads| {
        let kernel = threads.spawn(|| invert(rig, &input, &mut output));
        drop(hold);
        kernel.join().unwrap()
    })?;
    assert_eq!(output.to_vec::<u8>()?, inverted(&data));
    Ok(())
}

fn a_kernel_sees_leaves_and_ranges_in_order(rig: &Rig) -> Result<()> {
    let leaves = [pattern(4, 8), Vec::new(), pattern(5, 12)];
    let tuple = rig.gpu.upload(LiteralRef::tuple(&leaves)?)?;
    let mut output = rig.gpu.zeros(&bytes(32).into())?;
    let launch = rig.gpu.launch().read(&tuple).write_ranges(&mut output, [(0, 20..28), (0, 4..16)]);
    submit(launch, |scope| {
        let (inputs, outputs, encoder) = (scope.inputs(), scope.outputs(), scope.encoder());
        assert_eq!(inputs.iter().map(|input| input.byte_size()).collect::<Vec<_>>(), [8, 0, 12]);
        assert_refused(inputs[1].bind(7), "binding 7 has no bytes");
        assert_eq!(outputs[1].shape(), &bytes(32));
        for (from, to) in [&inputs[0], &inputs[2]].into_iter().zip(outputs) {
            let (src, dst) = (from.buffer().unwrap(), to.buffer().unwrap());
            encoder.copy_buffer_to_buffer(src, from.offset(), dst, to.offset(), to.byte_size());
        }
        Ok(())
    })?;
    let gap = vec![0; 4];
    assert_eq!(output.to_vec::<u8>()?, [&gap[..], &leaves[2], &gap, &leaves[0], &gap].concat());
    Ok(())
}

fn a_failed_kernel_fails_its_outputs_alone(rig: &Rig) -> Result<()> {
    type Kernel = fn(&mut Scope<'_>) -> Result<()>;
    let unaligned: Kernel = |scope| {
        let output = scope.outputs()[0].buffer().unwrap();
        scope.encoder().clear_buffer(output, 1, None);
        Ok(())
    };
    let kernels: [(Kernel, &str); 3] = [
        (unaligned, "COPY_BUFFER_ALIGNMENT"),
        (|_| Err(Error::other("no such pipeline")), "no such pipeline"),
        (|_| std::panic::resume_unwind(Box::new("gave up")), "gave up"),
    ];
    let input = rig.gpu.upload(&[1u32, 2, 3])?;
    for (kernel, cause) in kernels {
        let mut output = rig.gpu.zeros(input.shape())?;
        assert_refused(submit(rig.gpu.launch().read(&input).write(&mut output), kernel), cause);
        assert_refused(output.to_vec::<u32>(), cause);
        assert_eq!(input.to_vec::<u32>()?, [1, 2, 3]);
    }
    // No scope of ours is left to swallow the user's own errors.
    drop(rig.buffer(4, wgpu::BufferUsages::empty()));
    assert_eq!(rig.uncaptured.lock().unwrap().drain(..).count(), 1);
    Ok(())
}

fn an_adopted_buffer_takes_any_bytes(rig: &Rig) -> Result<()> {
    let mut model = pattern(6, 1024);
    let buffer = rig.buffer(1024, COPIES);
    rig.queue.write_buffer(&buffer, 0, &model);
    let (owner, released) = mpsc::channel::<()>();
    let ready = wgpu31::record_event(&rig.gpu)?;
    // SAFETY: the buffer is read again only after the owner has been dropped.
    let mut ours =
        unsafe { wgpu31::adopt_memory(&rig.gpu, &buffer, 101, bytes(802), owner, ready) }?;
    assert_eq!(ours.to_vec::<u8>()?, model[101..903]);

    ours.write_bytes(0, &[1, 2])?;
    model[101..103].copy_from_slice(&[1, 2]);
    ours.copy_within(&[Region::new(1, 502, 300)], DEFAULTS)?;
    model.copy_within(102..402, 603);
    assert_eq!(released.try_recv(), Err(mpsc::TryRecvError::Empty));
    drop(ours);
    assert_eq!(released.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    assert_eq!(rig.read(&buffer, 0, 1024), model);
    Ok(())
}

fn wgpu_keeps_what_we_wrote_to_an_untouched_buffer(rig: &Rig) -> Result<()> {
    let (data, buffer) = (pattern(7, 5 << 20), rig.buffer(6 << 20, COPIES));
    adopt(rig, &buffer, 6, 5 << 20)?.write(&data)?.wait()?;
    let found = rig.read(&buffer, 0, (5 << 20) + 12);
    assert!(found == [&[0; 6], &data[..], &[0; 6]].concat());
    Ok(())
}

fn unfit_buffers_are_refused(rig: &Rig) -> Result<()> {
    let storage = rig.buffer(64, wgpu::BufferUsages::STORAGE);
    assert_refused(adopt(rig, &storage, 0, 4), "COPY_SRC and COPY_DST");
    let ragged = rig.buffer(66, COPIES);
    for (offset, len) in [(0, 65), (64, 1), (u64::MAX, 1)] {
        assert_refused(adopt(rig, &ragged, offset, len), "does not fit");
    }
    assert_eq!(adopt(rig, &ragged, 64, 0)?.to_vec::<u8>()?, []);
    let destroyed = rig.buffer(64, COPIES);
    destroyed.destroy();
    assert_refused(adopt(rig, &destroyed, 0, 4), "destroyed");

    let other = Rig::new(rig.portable)?;
    assert_refused(adopt(rig, &other.buffer(64, COPIES), 0, 4), "does not belong");
    assert_refused(wgpu31::from_device(&rig.device, &other.queue), "another device");
    Ok(())
}

fn a_loan_outlives_its_buffer(rig: &Rig) -> Result<()> {
    let leaves = [pattern(8, 400), pattern(9, 3 << 20)];
    let tuple = rig.gpu.upload(LiteralRef::tuple(&leaves)?)?;
    // SAFETY: the arrays are only read, before the loan ends.
    let lent = unsafe { wgpu31::lend(&tuple) }?;
    tuple.delete();
    // These would take the memory, were it free.
    let _others = rig.gpu.upload(LiteralRef::tuple([pattern(10, 400), pattern(11, 3 << 20)])?)?;
    let operands = lent.arrays();
    assert_eq!(operands.len(), 2);
    for (operand, leaf) in operands.iter().zip(&leaves) {
        assert!(
            rig.read(operand.buffer().unwrap(), operand.offset(), operand.byte_size()) == *leaf
        );
    }
    Ok(())
}

fn an_exported_event_orders_the_users_work(rig: &Rig) -> Result<()> {
    let (data, buffer) = (pattern(12, 1 << 20), rig.buffer(1 << 20, COPIES));
    let mut ours = adopt(rig, &buffer, 0, 1 << 20)?;
    let hold = rig.gpu.hold(rig.gpu.streams())?;
    let written = ours.write(data.clone())?;
    assert!(!written.is_complete());
    let (submission_index, found) = std::thread::scope(|threads| {
        let user = threads.spawn(|| {
            let index = wgpu31::export_event(&rig.gpu, &written);
            (index.ok(), rig.read(&buffer, 0, 1 << 20))
        });
        drop(hold);
        user.join().unwrap()
    });
    assert!(found == data && submission_index.is_some());
    rig.device.poll(wgpu::PollType::Wait { submission_index, timeout: None }).unwrap();
    assert_refused(wgpu31::export_event(&rig.gpu, &Event::failed(Error::other("bad"))), "bad");
    Ok(())
}

/// An adopted buffer has no host address, so all of this goes through the device's own copies.
fn scattered_bytes_match_a_model(rig: &Rig) -> Result<()> {
    const HALF: usize = 5 << 20;
    let (source, buffer) = (pattern(13, HALF), rig.buffer(2 * HALF as u64, COPIES));
    let mut ours = adopt(rig, &buffer, 0, 2 * HALF as u64)?;
    let mut model = vec![0; 2 * HALF];
    let region =
        |&(src, dst, len): &(usize, usize, usize)| Region::new(src as _, dst as _, len as _);
    let regions = |copies: &[_]| copies.iter().map(region).collect::<Vec<_>>();

    // Thousands of neighbours within words, and then one copy larger than any scratch or chunk.
    let mut copies: Vec<_> = (0..2000).map(|i| (i * 7919 % 9973, i * 7 / 2, 1 + i % 3)).collect();
    copies.push((3, 8001, HALF - 8002));
    ours.write_regions(&source, &regions(&copies), DEFAULTS)?;
    for &(src, dst, len) in &copies {
        model[dst..][..len].copy_from_slice(&source[src..][..len]);
    }
    for shift in [1, 4] {
        let moves: Vec<_> =
            copies.iter().map(|&(_, at, len)| (at, HALF + at - shift.min(at), len)).collect();
        let moves = &moves[2..];
        ours.copy_within(&regions(moves), DEFAULTS)?;
        for &(src, dst, len) in moves {
            model.copy_within(src..src + len, dst);
        }
    }
    assert!(ours.read_bytes(1..)?.wait()?.as_bytes()? == &model[1..]);
    ours.copy_within(&[Region::new(4, HALF as u64, HALF as u64 - 4)], DEFAULTS)?.wait()?;
    model.copy_within(4..HALF, HALF);
    assert!(rig.read(&buffer, 0, 2 * HALF as u64) == model);
    Ok(())
}
