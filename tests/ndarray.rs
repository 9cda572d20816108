//! `ndarray` views of any strides in, and arrays out.

use tensorferry::interop::ndarray017::ndarray::{
    Array, Array0, Array2, Array3, ArrayD, Ix1, arr0, s,
};
use tensorferry::interop::ndarray017::{array_mut, array_ref, download, to_array};
use tensorferry::{Complex, DeviceOptions, bf16, open, open_with};

fn cube() -> Array3<i32> {
    Array::from_iter(0..4 * 6 * 10).into_shape_with_order((4, 6, 10)).unwrap()
}

#[test]
fn any_view_arrives_with_its_own_values() {
    let (cube, row) = (cube(), Array::from_iter(0..10));
    let views = [
        cube.view(),
        cube.view().permuted_axes([2, 0, 1]),
        cube.slice(s![..;-1, 1..;2, ..;-3]),
        cube.slice(s![2..2, .., ..]),
        row.broadcast((3, 2, 10)).unwrap(),
    ];
    for staged in [false, true] {
        let device = open_with("cpu:0", DeviceOptions::new().force_staging(staged)).unwrap();
        for view in &views {
            let buffer = device.upload(array_ref(view.view()).unwrap()).unwrap();
            let back: Array3<i32> = download(&buffer).unwrap();
            assert_eq!(back, view);
            let back: ArrayD<i32> = to_array(&buffer.download().unwrap().wait().unwrap()).unwrap();
            assert_eq!(back, view.into_dyn());
        }
    }
}

#[test]
fn a_download_into_a_view_leaves_its_gaps_alone() {
    let source = Array2::from_shape_fn((3, 2), |(row, column)| (10 * row + column) as i32);
    let buffer = open("cpu:0").unwrap().upload(array_ref(source.view()).unwrap()).unwrap();
    let (mut found, mut expected) = (Array2::from_elem((3, 5), -1), Array2::from_elem((3, 5), -1));
    buffer.download_into(array_mut(found.slice_mut(s![..;-1, 1..;2])).unwrap()).unwrap();
    expected.slice_mut(s![..;-1, 1..;2]).assign(&source);
    assert_eq!(found, expected);
}

#[test]
fn half_and_complex_elements_round_trip() {
    let cpu = open("cpu:0").unwrap();
    let halves = cube().mapv(|value| bf16::from_f32(value as f32)).reversed_axes();
    let back: Array3<bf16> =
        download(&cpu.upload(array_ref(halves.view()).unwrap()).unwrap()).unwrap();
    assert_eq!(back, halves);
    let scalar = arr0(Complex::new(1.5_f64, -2.0));
    let buffer = cpu.upload(array_ref(scalar.view()).unwrap()).unwrap();
    let back: Array0<Complex<f64>> = download(&buffer).unwrap();
    assert_eq!(back, scalar);
}

#[test]
fn a_wrong_rank_or_type_is_named() {
    let buffer = open("cpu:0").unwrap().upload(array_ref(cube().view()).unwrap()).unwrap();
    assert!(download::<i32, Ix1>(&buffer).unwrap_err().to_string().contains("rank 1"));
    assert!(download::<f32, Ix1>(&buffer).unwrap_err().to_string().contains("s32"));
}
