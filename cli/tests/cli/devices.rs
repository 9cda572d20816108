//! `devices`, and bad device names in every command.

use crate::{Folder, SAMPLE, rows};

#[test]
fn every_backend_has_a_device_or_a_reason() {
    let folder = Folder::new();
    let (found, text) = (folder.json("devices"), folder.text("devices"));
    let (ids, missing) =
        (rows(&found["devices"], &["id"]), rows(&found["unavailable"], &["backend"]));
    let built = [
        ("cpu", true),
        ("sim", true),
        ("cuda", cfg!(feature = "cuda")),
        ("vulkan", cfg!(feature = "vulkan")),
        ("wgpu", cfg!(feature = "wgpu")),
    ];
    for (backend, built) in built {
        let (present, absent) =
            (ids.contains(&format!("{backend}:0")), missing.contains(&backend.into()));
        assert_eq!(u8::from(present) + u8::from(absent), u8::from(built), "{backend}");
    }
    assert_eq!(rows(&found["devices"], &["id", "kind"])[0], "cpu:0 host");
    for item in ids.iter().chain(&rows(&found["unavailable"], &["reason"])) {
        assert!(!item.is_empty() && text.contains(item), "{item} is not in {text}");
    }
}

#[test]
fn a_bad_device_name_is_named_with_its_cause() {
    let folder = Folder::new();
    for (name, cause) in [
        ("tpu:0", "unknown device \"tpu:0\""),
        ("cpu:x", "unknown device \"cpu:x\""),
        ("cpu:-1", "unknown device \"cpu:-1\""),
        ("cpu:0,", "unknown device \"\""),
        ("cpu:9999", "cpu:9999 is not available"),
        ("cuda:99", "is not available"),
    ] {
        folder.refuses(&format!("copy {SAMPLE} out.safetensors --via cpu:1,{name}"), 1, cause);
        folder.refuses(&format!("bench u8[4] --device {name}"), 1, cause);
    }
}
