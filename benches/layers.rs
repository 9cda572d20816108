//! criterion benchmarks of each layer: shapes, layout changes, and whole transfers on the CPU device.

mod peers;

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput};
use peers::{Contender, LAYOUT_CHANGES, memcpys, noise, peers, upload};
use tensorferry::{ArrayMut, ArrayRef, ArrayShape, DeviceOptions, Literal, Shape};

fn group<'a>(
    criterion: &mut Criterion,
    name: &str,
    bytes: u64,
    contenders: impl IntoIterator<Item = Contender<'a>>,
) {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::BytesDecimal(bytes)).sampling_mode(criterion::SamplingMode::Flat);
    for (name, mut call) in contenders {
        group.bench_function(name, |bencher| bencher.iter(&mut call));
    }
}

fn shapes(criterion: &mut Criterion) {
    let text = "(f32[2,3]{0,1}, bf16[8,256]{1,0:T(8,128)(2,1)S(1)})";
    let shape: Shape = text.parse().unwrap();
    criterion
        .bench_function("shape/parse", |bencher| bencher.iter(|| black_box(text).parse::<Shape>()));
    criterion
        .bench_function("shape/print", |bencher| bencher.iter(|| black_box(&shape).to_string()));
}

fn layouts(criterion: &mut Criterion) {
    let cpu = tensorferry::open("cpu:0").unwrap();
    for text in LAYOUT_CHANGES.lines() {
        let shape: ArrayShape = text.parse().unwrap();
        let (source, destination) = (&*noise(shape.byte_size()), noise(shape.byte_size()));
        let host = ArrayRef::from_bytes(source, shape.with_default_layout()).unwrap();
        let relayout =
            || host.copy_to(ArrayMut::from_bytes(destination, shape.clone()).unwrap()).unwrap();
        let ours = [upload(&cpu, &shape, source), ("relayout alone", Box::new(relayout))];
        let contenders = ours.into_iter().chain(memcpys(source)).chain(peers(&shape, source));
        group(criterion, &format!("layout/{text}"), shape.byte_size(), contenders);
    }
}

fn transfers(criterion: &mut Criterion) {
    let cpu = tensorferry::open("cpu:0").unwrap();
    let staged = tensorferry::open_with("cpu:0", DeviceOptions::new().force_staging(true)).unwrap();
    let shape: ArrayShape = "f32[8192,8192]".parse().unwrap();
    let source = &*noise(shape.byte_size());
    let buffer = cpu.upload(source).unwrap();
    let ours: [Contender<'_>; 4] = [
        ("upload", upload(&cpu, &shape, source).1),
        ("staged upload", upload(&staged, &shape, source).1),
        ("download", Box::new(|| drop(buffer.download().unwrap().wait().unwrap()))),
        ("duplicate", Box::new(|| buffer.duplicate().unwrap().ready().wait().unwrap())),
    ];
    group(criterion, "dense", shape.byte_size(), ours.into_iter().chain(memcpys(source)));

    let leaves =
        Literal::tuple(source.chunks(1024).take(10_000).map(|leaf| leaf.to_vec().into())).unwrap();
    criterion.bench_function("small/10,000 leaves", |bencher| {
        bencher.iter(|| cpu.upload(&leaves).unwrap().ready().wait())
    });
    criterion.bench_function("small/256 bytes", |bencher| {
        bencher.iter(|| cpu.upload(&source[..256]).unwrap().ready().wait())
    });
}

fn main() {
    let criterion = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(200));
    let mut criterion =
        criterion.measurement_time(Duration::from_millis(600)).configure_from_args();
    for layer in [shapes, layouts, transfers] {
        layer(&mut criterion);
    }
    criterion.final_summary();
}
