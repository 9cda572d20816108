//! The nine layout changes, as tensorferry and its Rust peers make them.

use std::hint::black_box;

use ndarray::{ArrayViewD, ArrayViewMutD, Zip};
use strided_view::{StridedView, StridedViewMut};
use tensorferry::backend::HostMemory;
use tensorferry::{ArrayRef, ArrayShape, Device, TransferOptions};
use threadteam::{Exec, Pool};

/// Device shapes for a row-major host array.
pub(crate) const LAYOUT_CHANGES: &str = include_str!("layouts.txt");

/// A name, and one call to time.
pub(crate) type Contender<'a> = (&'static str, Box<dyn FnMut() + 'a>);

pub(crate) fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Bytes that differ from place to place, on huge pages as a device's are, so that no peer is at a
/// disadvantage. They are never freed.
pub(crate) fn noise(len: u64) -> &'static mut [u8] {
    let memory = Box::leak(Box::new(HostMemory::new(len).unwrap()));
    // SAFETY: the memory is initialised, lives for ever, and is reached through this slice alone.
    let bytes = unsafe { std::slice::from_raw_parts_mut(memory.as_ptr().as_ptr(), memory.size()) };
    bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
    bytes
}

/// `memcpy` on one thread, and on all.
pub(crate) fn memcpys(source: &[u8]) -> [Contender<'_>; 2] {
    let [one, all] = [(); 2].map(|()| noise(source.len() as u64));
    let part = source.len().div_ceil(threads());
    let threaded = move || {
        std::thread::scope(|scope| {
            for (from, to) in source.chunks(part).zip(all.chunks_mut(part)) {
                scope.spawn(|| black_box(to).copy_from_slice(from));
            }
        });
    };
    [
        ("memcpy", Box::new(move || black_box(&mut *one).copy_from_slice(source))),
        ("threaded memcpy", Box::new(threaded)),
    ]
}

pub(crate) fn upload<'a>(
    device: &'a Device,
    shape: &ArrayShape,
    source: &'a [u8],
) -> Contender<'a> {
    let host = ArrayRef::from_bytes(source, shape.with_default_layout()).unwrap();
    let options = TransferOptions::new().shape(shape.clone());
    (
        "tensorferry",
        Box::new(move || {
            device.upload_with(host.clone(), &options).unwrap().ready().wait().unwrap()
        }),
    )
}

/// `ndarray` and `strided-perm`, each on all threads and into warm memory.
pub(crate) fn peers<'a>(shape: &ArrayShape, source: &'a [u8]) -> [Contender<'a>; 2] {
    // The floats have kernels of their own in `strided-perm`.
    match shape.element_type().bytes() {
        1 => typed_peers::<u8>(shape, source),
        2 => typed_peers::<u16>(shape, source),
        4 => typed_peers::<f32>(shape, source),
        _ => typed_peers::<f64>(shape, source),
    }
}

fn typed_peers<'a, T: bytemuck::Pod + Send + Sync>(
    shape: &ArrayShape,
    source: &'a [u8],
) -> [Contender<'a>; 2] {
    let [first, second] =
        [(); 2].map(|()| bytemuck::cast_slice_mut::<u8, T>(noise(source.len() as u64)));
    let source = bytemuck::cast_slice::<u8, T>(source);
    let dims: Vec<usize> = shape.dims().iter().map(|&dim| dim as usize).collect();
    let order: Vec<usize> = shape.layout().minor_to_major().iter().rev().copied().collect();
    let from = ArrayViewD::from_shape(dims, source).unwrap().permuted_axes(order);
    let mut to = ArrayViewMutD::from_shape(from.shape(), first).unwrap();

    let strided_from = StridedView::new(source, from.shape(), from.strides(), 0).unwrap();
    let mut strided_to = StridedViewMut::new(second, to.shape(), to.strides(), 0).unwrap();
    let pool = Pool::builder().threads(threads()).build().unwrap();
    let permute = move || {
        strided_perm::copy_into(
            &mut strided_to,
            &strided_from,
            Exec::new(&pool, threads()).unwrap(),
        )
        .unwrap()
    };
    let assign = move || Zip::from(&mut to).and(&from).par_for_each(|to, from| *to = *from);
    [("ndarray", Box::new(assign)), ("strided-perm", Box::new(permute))]
}
