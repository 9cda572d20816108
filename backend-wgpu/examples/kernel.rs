//! Uploads a tuple, runs a WGSL shader on it on the program's own wgpu device, and checks the result.

use tensorferry_core::{Device, ElementType, Error, LiteralRef, Result, Shape};
use tensorferry_wgpu::interop::wgpu31::{self, wgpu};

const SHADER: &str = "
    @group(0) @binding(0) var<storage, read> x: array<f32>;
    @group(0) @binding(1) var<storage, read> y: array<f32>;
    @group(0) @binding(2) var<storage, read_write> sum: array<f32>;

    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < arrayLength(&sum) {
            sum[id.x] = 2.0 * x[id.x] + y[id.x];
        }
    }
";

const LEN: u32 = 10_000;

pub(crate) fn main() -> Result<()> {
    // What a program that uses wgpu already has: a device, its queue, and a pipeline.
    let instance = wgpu::Instance::default();
    let adapter = pollster::block_on(instance.request_adapter(&Default::default()));
    let adapter = adapter.map_err(Error::other)?;
    let (device, queue) =
        pollster::block_on(adapter.request_device(&Default::default())).map_err(Error::other)?;
    let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(SHADER.into()),
    });
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &module,
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });

    let gpu = Device::new(wgpu31::from_device(&device, &queue)?)?;
    let x: Vec<f32> = (0..LEN).map(|i| i as f32).collect();
    let y: Vec<f32> = (0..LEN).map(|i| (i % 7) as f32).collect();
    let pair = gpu.upload(LiteralRef::tuple([&x, &y])?)?;
    let mut sum = gpu.zeros(&Shape::array(ElementType::F32, [u64::from(LEN)])?)?;

    // The launch orders the shader after the upload, and the download after the shader.
    let launch = gpu.launch().read(&pair).write(&mut sum);
    let kernel = |scope: &mut wgpu31::Scope<'_>| {
        let (inputs, outputs) = (scope.inputs(), scope.outputs());
        let bindings = scope.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[inputs[0].bind(0)?, inputs[1].bind(1)?, outputs[0].bind(2)?],
        });
        let mut pass = scope.encoder().begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &bindings, &[]);
        pass.dispatch_workgroups(LEN.div_ceil(64), 1, 1);
        Ok(())
    };
    // SAFETY: the shader reads the two inputs, and writes the output alone.
    unsafe { wgpu31::launch(launch, kernel) }?;

    let expected: Vec<f32> = x.iter().zip(&y).map(|(x, y)| 2.0 * x + y).collect();
    assert_eq!(sum.to_vec::<f32>()?, expected);
    println!("{LEN} sums are right on {}", gpu.info().description());
    Ok(())
}
