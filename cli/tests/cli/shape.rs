//! `shape`.

use serde_json::json;

use crate::Folder;

#[test]
fn prints_the_canonical_text_the_size_and_the_offset() {
    let folder = Folder::new();
    let tiled = "shape f32[3,5]{1,0:T(2,2)} --index 2,3";
    assert_eq!(
        folder.json(tiled),
        json!({"shape": "f32[3,5]{1,0:T(2,2)}", "bytes": 96, "offset": 17})
    );
    assert_eq!(folder.text(tiled), "shape   f32[3,5]{1,0:T(2,2)}\nbytes   96\noffset  17\n");
    assert_eq!(
        folder.json("shape s4[2,3]"),
        json!({"shape": "s4[2,3]{1,0}", "bytes": 6, "offset": null})
    );
    assert_eq!(folder.json("shape u4[9]{0:E(4)}")["bytes"], 5);
    assert_eq!(folder.json("shape f64[] --index=")["offset"], 0);
    assert_eq!(folder.json("shape (f32[2],token[])")["shape"], "(f32[2]{0}, token[])");
}

#[test]
fn a_bad_shape_or_index_names_the_cause() {
    let folder = Folder::new();
    for (arguments, status, cause) in [
        ("f33[2]", 1, "f33"),
        ("f32[2,3", 1, "at byte 7"),
        ("f32[<=4]", 1, "<="),
        ("f32[2,3]{0}", 1, "rank"),
        ("f32[4294967296,4294967296]", 1, "limit"),
        ("f32[2,3] --index 1,3", 1, "no element at the index [1, 3]"),
        ("f32[2,3] --index 1", 1, "no element at the index [1]"),
        ("(f32[2]) --index 0", 1, "single array"),
        ("f32[2,3] --index one", 2, "whole numbers"),
        ("", 2, "<TEXT>"),
    ] {
        folder.refuses(&format!("shape {arguments}"), status, cause);
    }
}
