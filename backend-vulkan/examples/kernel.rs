//! Uploads a tuple, runs a compute shader that finds the leaves through the tuple's table, and
//! downloads the result. The shader is `kernel.comp`.

use std::error::Error;

use tensorferry_core::{Device, Literal};
use tensorferry_vulkan::VulkanBackend;
use tensorferry_vulkan::interop::ash038::{self, Handles, ash::vk};

const SHADER: &[u32] = &include!("kernel.spv.in");
const COUNT: u32 = 100_000;

fn main() -> Result<(), Box<dyn Error>> {
    let gpu = Device::new(VulkanBackend::new(0)?)?;
    run(&gpu)?;
    println!("{COUNT} results are right on {}", gpu.info().description());
    Ok(())
}

/// Computes `2 * x + y` on `gpu`, and checks it.
pub(crate) fn run(gpu: &Device) -> Result<(), Box<dyn Error>> {
    if !gpu.info().has_addresses() {
        return Err("this device has no buffer addresses, so its tuples have no tables".into());
    }
    let pipeline = Pipeline::new(Handles::of(gpu)?)?;

    let x: Vec<f32> = (0..COUNT).map(|i| i as f32).collect();
    let y: Vec<f32> = (0..COUNT).map(|i| (i % 7) as f32).collect();
    let expected: Vec<f32> = x.iter().zip(&y).map(|(x, y)| 2.0 * x + y).collect();
    let dims = [u64::from(COUNT)];
    let pair =
        gpu.upload(Literal::tuple([Literal::from_vec(x, dims)?, Literal::from_vec(y, dims)?])?)?;
    let mut result = gpu.zeros(pair.element(0)?.shape())?;

    // No wait is needed: naming the operands orders the kernel after the upload.
    let operands = gpu.launch().read(&pair).write(&mut result);
    let record = |scope: &ash038::Scope| {
        let (device, commands) = (scope.device(), scope.command_buffer());
        let [table, result] = [&scope.tables()[0], &scope.outputs()[0]]
            .map(|span| span.address().expect("the device has addresses").to_le_bytes());
        let arguments = [&table[..], &result, &COUNT.to_le_bytes()].concat();
        // SAFETY: the command buffer is being recorded, and the arguments fit the layout.
        unsafe {
            device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            let stage = vk::ShaderStageFlags::COMPUTE;
            device.cmd_push_constants(commands, pipeline.layout, stage, 0, &arguments);
            device.cmd_dispatch(commands, COUNT.div_ceil(64), 1, 1);
        }
        Ok(())
    };
    // SAFETY: the shader reads `pair` and writes `result`, and the pipeline outlives the kernel.
    let done = unsafe { ash038::launch(operands, record) }?;

    let found = result.to_vec::<f32>();
    done.wait()?;
    if found? != expected {
        return Err("the kernel's result is wrong".into());
    }
    Ok(())
}

/// The shader as a compute pipeline, which takes its arguments as push constants.
struct Pipeline {
    handles: Handles,
    module: vk::ShaderModule,
    layout: vk::PipelineLayout,
    raw: vk::Pipeline,
}

impl Pipeline {
    fn new(handles: Handles) -> Result<Self, vk::Result> {
        let (module, layout, raw) = Default::default();
        let mut this = Self { handles, module, layout, raw };
        let (device, compute) = (this.handles.device(), vk::ShaderStageFlags::COMPUTE);
        let arguments = [vk::PushConstantRange::default().stage_flags(compute).size(20)];
        // SAFETY: the words are valid SPIR-V for this layout, and `drop` destroys what is made.
        unsafe {
            let info = vk::ShaderModuleCreateInfo::default().code(SHADER);
            this.module = device.create_shader_module(&info, None)?;
            let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&arguments);
            this.layout = device.create_pipeline_layout(&info, None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(compute)
                .module(this.module)
                .name(c"main");
            let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(this.layout);
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            this.raw = made.map_err(|(_, code)| code)?[0];
        }
        Ok(this)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        let device = self.handles.device();
        // SAFETY: no kernel uses the objects any more, and those that were never made are null.
        unsafe {
            device.destroy_pipeline(self.raw, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_shader_module(self.module, None);
        }
    }
}
