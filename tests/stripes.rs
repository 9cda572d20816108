//! Layout changes whose staged chunks are several ranges each.

use tensorferry::{ArrayRef, ArrayShape, DeviceOptions, TransferOptions, open_with};

#[test]
fn planar_layouts_are_right_in_chunks_of_any_size() {
    for text in ["u8[2200,2001,3]{1,0,2}", "f32[16,16,16,16,16,8]{2,0,4,1,3,5}"] {
        let shape: ArrayShape = text.parse().unwrap();
        let bytes: Vec<u8> = (0..shape.byte_size()).map(|index| (index % 251) as u8).collect();
        let host = ArrayRef::from_bytes(&bytes, shape.with_default_layout()).unwrap();
        let options = TransferOptions::new().shape(shape);
        let direct =
            tensorferry::open("cpu:0").unwrap().upload_with(host.clone(), &options).unwrap();
        for limit in [1 << 20, 64 << 20] {
            let staging = DeviceOptions::new().force_staging(true).staging_limit(limit);
            let staged =
                open_with("cpu:0", staging).unwrap().upload_with(host.clone(), &options).unwrap();
            let [expected, found] =
                [&direct, &staged].map(|buffer| buffer.read_bytes(..).unwrap().wait().unwrap());
            assert!(
                expected.as_bytes().unwrap() == found.as_bytes().unwrap(),
                "{text} up, limit {limit}"
            );
            let back = staged.download().unwrap().wait().unwrap();
            assert!(back.as_bytes().unwrap() == bytes, "{text} down, limit {limit}");
        }
    }
}
