//! Kernels, adoption, lending and events, against a user's own Vulkan code.

use std::sync::Arc;

use tensorferry_conformance::interop::libtest_mimic08::libtest_mimic::Trial;
use tensorferry_core::backend::{Backend, Direction};
use tensorferry_core::{ArrayShape, Device, ElementType, Error, Event, Launch, Result};
use tensorferry_vulkan::interop::ash038::{self, Handles, Scope, Span, ash::vk};

use crate::rig::{self, Outcome, trial};
use crate::user::{self, Gate, OwnBuffer, Submission, Timeline};

pub(crate) fn trials() -> Vec<Trial> {
    macro_rules! trials {
        ($($test:ident),* $(,)?) => {
            vec![$(trial(concat!("interop::", stringify!($test)), $test)),*]
        };
    }
    trials![
        the_kernel_example_is_right,
        a_kernel_is_ordered_between_transfers,
        a_failed_kernel_fails_its_outputs_alone,
        an_adopted_buffer_waits_for_its_semaphore,
        an_adopted_buffer_is_written_at_any_offset,
        a_lent_buffer_is_read_after_its_exported_event,
        a_lent_table_holds_the_leaves_addresses,
        overwriting_the_shared_queue_does_no_harm,
        sizes_outside_the_contract_are_refused,
        an_adopted_device_is_released_last,
        bad_adoptions_are_refused,
    ]
}

const COUNT: u64 = 1000;

fn numbers(first: u32) -> Vec<u32> {
    (first..).take(COUNT as usize).collect()
}

fn shape(element_type: ElementType, count: u64) -> ArrayShape {
    ArrayShape::new(element_type, [count]).unwrap()
}

/// Copies the first input to the first output, and then ends with `end`.
fn copy_kernel(operands: Launch<'_>, end: fn() -> Result<()>) -> Result<Event> {
    let record = |scope: &Scope| {
        user::copy(scope.device(), scope.command_buffer(), &scope.inputs()[0], &scope.outputs()[0]);
        Ok(end()?)
    };
    // SAFETY: the one command reads an input and writes an output.
    unsafe { ash038::launch(operands, record) }
}

fn the_kernel_example_is_right() -> Outcome {
    crate::kernel::run(&Device::new(rig::open(0)?)?)?;
    crate::kernel::run(&rig::staged(rig::open(0)?)?)
}

fn a_kernel_is_ordered_between_transfers() -> Outcome {
    for backend in [rig::open(0)?, rig::with_three_timelines(rig::open(0)?)?] {
        let gpu = rig::staged(backend)?;
        let mut input = gpu.zeros(&shape(ElementType::U32, COUNT).into())?;
        let mut output = gpu.zeros(input.shape())?;
        input.write(numbers(1))?;
        copy_kernel(gpu.launch().read(&input).write(&mut output), || Ok(()))?;
        input.write(numbers(5000))?;
        assert_eq!(output.to_vec::<u32>()?, numbers(1));
        assert_eq!(input.to_vec::<u32>()?, numbers(5000));
    }
    Ok(())
}

fn a_failed_kernel_fails_its_outputs_alone() -> Outcome {
    let gpu = rig::staged(rig::open(0)?)?;
    let input = gpu.upload(numbers(1))?;
    let ends: [fn() -> Result<()>; 2] = [
        || Err(Error::other("no such shader")),
        || std::panic::resume_unwind(Box::new("no such shader")),
    ];
    for end in ends {
        let mut output = gpu.zeros(input.shape())?;
        let refusal = copy_kernel(gpu.launch().read(&input).write(&mut output), end).unwrap_err();
        assert!(refusal.to_string().contains("no such shader"), "{refusal}");
        assert!(output.to_vec::<u32>().is_err());
    }
    let mut output = gpu.zeros(input.shape())?;
    copy_kernel(gpu.launch().read(&input).write(&mut output), || Ok(()))?;
    assert_eq!(output.to_vec::<u32>()?, numbers(1));
    Ok(())
}

fn an_adopted_buffer_waits_for_its_semaphore() -> Outcome {
    let gpu = rig::staged(rig::open_for_host_signals(0)?)?;
    let handles = Handles::of(&gpu)?;
    let words = shape(ElementType::U32, COUNT);
    let mut output = gpu.zeros(&words.clone().into())?;
    gpu.synchronize()?;

    let (own, latch) = (OwnBuffer::new(&handles, 8192), Timeline::new(&handles));
    let producer = Submission::new(&handles, &[(latch.raw, 1)], |device, commands| {
        // SAFETY: the range is aligned and lies in the buffer.
        unsafe { device.cmd_fill_buffer(commands, own.raw, 256, 4 * COUNT, 0xfeed_f00d) };
    });
    let done = producer.done.clone();
    // SAFETY: each owner keeps its object, the signal is submitted, and only the fill writes the span.
    let (ready, adopted) = unsafe {
        let ready = ash038::adopt_event(&gpu, done.raw, 1, done.clone())?;
        let span = Span::new(own.raw, 256, 4 * COUNT);
        (ready.clone(), ash038::adopt_memory(&gpu, span, words, own.clone(), ready)?)
    };
    let copied = copy_kernel(gpu.launch().read(&adopted).write(&mut output), || Ok(()))?;
    let download = adopted.download()?;
    drop(adopted);
    let early = (ready.is_complete(), copied.is_complete(), Arc::strong_count(&own));
    latch.signal(1);

    assert_eq!(early, (false, false, 2));
    assert_eq!(download.wait()?.to_vec::<u32>()?, [0xfeed_f00d; COUNT as usize]);
    assert_eq!(output.to_vec::<u32>()?, [0xfeed_f00d; COUNT as usize]);
    drop((producer, ready, copied));
    rig::await_release(&own);
    rig::await_release(&done);
    Ok(())
}

fn an_adopted_buffer_is_written_at_any_offset() -> Outcome {
    let gpu = Device::new(rig::open(0)?)?;
    let own = OwnBuffer::new(&Handles::of(&gpu)?, 64);
    let adopt = |offset, size| {
        let (span, shape) = (Span::new(own.raw, offset, size), shape(ElementType::U8, size));
        // SAFETY: the span lies in the buffer, and each result is done with before the next is made.
        unsafe { ash038::adopt_memory(&gpu, span, shape, own.clone(), Event::ready()) }
    };
    let mut expected: Vec<u8> = (0..64).collect();
    adopt(0, 64)?.write_bytes(0, &expected)?.wait()?;
    adopt(5, 32)?.fill(200_u8)?.wait()?;
    expected[5..37].fill(200);
    assert_eq!(adopt(0, 64)?.to_vec::<u8>()?, expected);
    Ok(())
}

fn a_lent_buffer_is_read_after_its_exported_event() -> Outcome {
    let gpu = rig::staged(rig::open_for_host_signals(0)?)?;
    let handles = Handles::of(&gpu)?;
    let input = gpu.upload(numbers(1))?;
    let mut produced = gpu.zeros(input.shape())?;
    gpu.synchronize()?;
    assert!(ash038::export_event(&gpu, &input.ready())?.is_empty());

    let own = OwnBuffer::new(&handles, 4 * COUNT);
    let gate = Gate::close(&handles);
    copy_kernel(gpu.launch().read(&input).write(&mut produced), || Ok(()))?;
    let loan = ash038::lend(&produced.freeze())?;
    let points = ash038::export_event(&gpu, &loan.ready())?;
    let waits: Vec<_> = points.iter().map(|point| (point.semaphore(), point.value())).collect();
    let lent = loan.arrays();
    let span = Span::new(own.raw, 0, 4 * COUNT);
    let reader = Submission::new(&handles, &waits, |device, commands| {
        user::copy(device, commands, &lent[0], &span)
    });
    drop(gate);
    assert!(!waits.is_empty());
    assert_eq!(loan.table(), None);

    let words = lent[0].shape().unwrap().clone();
    // SAFETY: each owner keeps its object, the signal is submitted, and only the copy writes the span.
    let copy = unsafe {
        let read = ash038::adopt_event(&gpu, reader.done.raw, 1, reader.done.clone())?;
        loan.end_after(&read);
        ash038::adopt_memory(&gpu, span, words, own, read)?
    };
    assert_eq!(copy.to_vec::<u32>()?, numbers(1));
    Ok(())
}

fn a_lent_table_holds_the_leaves_addresses() -> Outcome {
    let gpu = Device::new(rig::open(0)?)?;
    let leaves = [gpu.upload(numbers(1))?, gpu.upload(Vec::<u32>::new())?, gpu.upload(numbers(2))?];
    let tuple = gpu.tuple(&leaves)?;
    let loan = ash038::lend(&tuple)?;
    let spans = loan.arrays();
    assert_eq!(spans.iter().map(Span::byte_size).collect::<Vec<_>>(), [4 * COUNT, 0, 4 * COUNT]);
    assert_eq!(spans[1].buffer(), vk::Buffer::null());
    assert_eq!(loan.table().map(|table| table.byte_size()), Some(24));
    let addresses = [spans[0].address().unwrap(), 0, spans[2].address().unwrap()];
    assert_eq!(tuple.read_bytes(..)?.wait()?.as_bytes()?, addresses.map(u64::to_le_bytes).concat());
    Ok(())
}

fn an_adopted_device_is_released_last() -> Outcome {
    let handles = Arc::new(Handles::new(&rig::open(0)?));
    let adoption = rig::adoption(&handles, handles.queue_family()).device_addresses(true);
    // SAFETY: the handles are those of one of our own devices, on which addresses are enabled.
    let gpu = rig::staged(unsafe { adoption.open(handles.clone()) }?)?;
    assert_eq!(Handles::of(&gpu)?.device().handle(), handles.device().handle());
    crate::kernel::run(&gpu)?;
    let buffer = gpu.upload(numbers(1))?;
    drop(gpu);
    assert_eq!(buffer.to_vec::<u32>()?, numbers(1));
    assert_eq!(Arc::strong_count(&handles), 2);
    drop(buffer);
    // The layer reports whatever we have left on the device when it is destroyed here.
    rig::await_release(&handles);
    Ok(())
}

fn overwriting_the_shared_queue_does_no_harm() -> Outcome {
    let gpu = rig::staged(rig::open(0)?)?;
    *Handles::of(&gpu)?.queue().lock().unwrap() = vk::Queue::null();
    assert_eq!(gpu.upload(numbers(1))?.to_vec::<u32>()?, numbers(1));
    Ok(())
}

fn sizes_outside_the_contract_are_refused() -> Outcome {
    let backend = rig::open(0)?;
    for bytes in [0, usize::MAX] {
        let memory = backend.allocate(bytes as u64, tensorferry_core::MemorySpace::DEVICE);
        for refused in [memory, backend.allocate_staging(bytes, Direction::Upload)] {
            assert!(refused.unwrap_err().to_string().contains("allocates 1 to"));
        }
    }
    Ok(())
}

fn bad_adoptions_are_refused() -> Outcome {
    let gpu = Device::new(rig::open(0)?)?;
    let handles = Handles::of(&gpu)?;
    let own = OwnBuffer::new(&handles, 64);
    let adopt = |buffer, size, shape: &str| {
        let shape: tensorferry_core::Shape = shape.parse().unwrap();
        let (span, shape) = (Span::new(buffer, 0, size), shape.as_array().unwrap().clone());
        // SAFETY: each of these is refused before the span is used.
        unsafe { ash038::adopt_memory(&gpu, span, shape, own.clone(), Event::ready()) }.unwrap_err()
    };
    // SAFETY: both are refused before the queue or the semaphore is used.
    let (family, semaphore) = unsafe {
        (
            rig::adoption(&handles, 99).open(own.clone()).unwrap_err(),
            ash038::adopt_event(&gpu, vk::Semaphore::null(), 1, own.clone()).unwrap_err(),
        )
    };
    for (error, expected) in [
        (adopt(own.raw, 64, "f32[17]"), "68 bytes, but found 64 bytes"),
        (adopt(own.raw, 64, "f32[16]{0:S(5)}"), "is not in device memory"),
        (adopt(vk::Buffer::null(), 64, "f32[16]"), "buffer to adopt is null"),
        (family, "has no queue family 99"),
        (semaphore, "semaphore to adopt is null"),
    ] {
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert_eq!(Arc::strong_count(&own), 1);
    Ok(())
}
