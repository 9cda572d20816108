//! The Vulkan code of a program that works beside the library.

use std::sync::Arc;

use tensorferry_vulkan::interop::ash038::ash::{self, vk};
use tensorferry_vulkan::interop::ash038::{Handles, Span};

pub(crate) struct Timeline {
    handles: Handles,
    pub(crate) raw: vk::Semaphore,
}

impl Timeline {
    pub(crate) fn new(handles: &Handles) -> Arc<Self> {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device has timeline semaphores.
        let raw = unsafe { handles.device().create_semaphore(&info, None) }.unwrap();
        Arc::new(Self { handles: handles.clone(), raw })
    }

    pub(crate) fn signal(&self, value: u64) {
        let info = vk::SemaphoreSignalInfo::default().semaphore(self.raw).value(value);
        // SAFETY: the tests signal rising values, below any that is pending.
        unsafe { self.handles.device().signal_semaphore(&info) }.unwrap();
    }

    pub(crate) fn wait(&self, value: u64) {
        let (semaphores, values) = ([self.raw], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is alive.
        unsafe { self.handles.device().wait_semaphores(&info, 60_000_000_000) }.unwrap();
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: whoever waits for the semaphore holds it.
        unsafe { self.handles.device().destroy_semaphore(self.raw, None) };
    }
}

/// Commands on the device's compute queue. Dropping this waits for them.
pub(crate) struct Submission {
    pool: vk::CommandPool,
    /// Reaches 1 at their end.
    pub(crate) done: Arc<Timeline>,
}

impl Submission {
    pub(crate) fn new(
        handles: &Handles,
        waits: &[(vk::Semaphore, u64)],
        record: impl FnOnce(&ash::Device, vk::CommandBuffer),
    ) -> Self {
        let (device, done) = (handles.device(), Timeline::new(handles));
        let (semaphores, values): (Vec<_>, Vec<_>) = waits.iter().copied().unzip();
        let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; waits.len()];
        // SAFETY: the pool is this call's alone, the queue is locked, and `drop` waits for the end.
        unsafe {
            let info =
                vk::CommandPoolCreateInfo::default().queue_family_index(handles.queue_family());
            let pool = device.create_command_pool(&info, None).unwrap();
            let info =
                vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            let commands = device.allocate_command_buffers(&info).unwrap();
            device.begin_command_buffer(commands[0], &Default::default()).unwrap();
            record(device, commands[0]);
            device.end_command_buffer(commands[0]).unwrap();
            let mut timeline = vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&values)
                .signal_semaphore_values(&[1]);
            let info = vk::SubmitInfo::default()
                .wait_semaphores(&semaphores)
                .wait_dst_stage_mask(&stages)
                .command_buffers(&commands)
                .signal_semaphores(std::slice::from_ref(&done.raw))
                .push_next(&mut timeline);
            device
                .queue_submit(*handles.queue().lock().unwrap(), &[info], vk::Fence::null())
                .unwrap();
            Self { pool, done }
        }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.done.wait(1);
        // SAFETY: the commands have run.
        unsafe { self.done.handles.device().destroy_command_pool(self.pool, None) };
    }
}

/// Stalls the compute queue until it is dropped.
pub(crate) struct Gate {
    _waiting: Submission,
    latch: Arc<Timeline>,
}

impl Gate {
    pub(crate) fn close(handles: &Handles) -> Self {
        let latch = Timeline::new(handles);
        Self { _waiting: Submission::new(handles, &[(latch.raw, 1)], |_, _| {}), latch }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.latch.signal(1);
    }
}

pub(crate) struct OwnBuffer {
    handles: Handles,
    memory: vk::DeviceMemory,
    pub(crate) raw: vk::Buffer,
}

impl OwnBuffer {
    pub(crate) fn new(handles: &Handles, size: u64) -> Arc<Self> {
        let (device, families) = (handles.device(), handles.queue_families());
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let mut info = vk::BufferCreateInfo::default().size(size).usage(usage);
        if families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(families);
        }
        // SAFETY: the memory meets the buffer's requirements.
        unsafe {
            let raw = device.create_buffer(&info, None).unwrap();
            let needs = device.get_buffer_memory_requirements(raw);
            let info = vk::MemoryAllocateInfo::default()
                .allocation_size(needs.size)
                .memory_type_index(needs.memory_type_bits.trailing_zeros());
            let memory = device.allocate_memory(&info, None).unwrap();
            device.bind_buffer_memory(raw, memory, 0).unwrap();
            Arc::new(Self { handles: handles.clone(), memory, raw })
        }
    }
}

impl Drop for OwnBuffer {
    fn drop(&mut self) {
        // SAFETY: whoever uses the buffer holds it.
        unsafe {
            self.handles.device().destroy_buffer(self.raw, None);
            self.handles.device().free_memory(self.memory, None);
        }
    }
}

/// Records a copy of all of `from` to the start of `to`.
pub(crate) fn copy(device: &ash::Device, commands: vk::CommandBuffer, from: &Span, to: &Span) {
    assert!(from.byte_size() <= to.byte_size());
    let region = vk::BufferCopy {
        src_offset: from.offset(),
        dst_offset: to.offset(),
        size: from.byte_size(),
    };
    // SAFETY: the tests pass a command buffer that is being recorded, and live spans that lie apart.
    unsafe { device.cmd_copy_buffer(commands, from.buffer(), to.buffer(), &[region]) };
}
