//! `--trace`.

use std::collections::HashMap;

use serde_json::Value;

use crate::{Folder, SAMPLE, SAMPLE_BYTES};

/// Each slice with the names of its process and its thread. No two of one thread may overlap.
fn slices(folder: &Folder) -> Vec<(String, String, Value)> {
    let trace: Value = serde_json::from_slice(&folder.read("trace.json")).unwrap();
    let (mut names, mut ends, mut slices) = (HashMap::new(), HashMap::new(), Vec::new());
    for event in trace["traceEvents"].as_array().unwrap() {
        let (pid, tid) = (event["pid"].as_u64(), event["tid"].as_u64());
        if event["ph"] == "M" {
            names.insert((pid, tid), event["args"]["name"].as_str().unwrap().to_owned());
            continue;
        }
        let [start, length] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap());
        assert!(ends.insert(tid, start + length).is_none_or(|end| end <= start), "{event}");
        slices.push((names[&(pid, None)].clone(), names[&(pid, tid)].clone(), event.clone()));
    }
    slices
}

#[test]
fn every_job_is_on_a_track_of_its_device_and_stream() {
    let folder = Folder::new();
    folder.text(&format!("copy {SAMPLE} out.safetensors --via cpu:0,sim:0 --trace trace.json"));
    let slices = slices(&folder);
    for (device, track, slice) in &slices {
        assert_eq!(slice["args"]["device"], **device);
        assert_eq!(slice["args"]["stream"], track.split(' ').next().unwrap());
        assert!(slice["args"]["waits"].is_u64() && slice["args"]["waited_us"].is_f64(), "{slice}");
    }
    for (device, stream) in
        [("cpu:0", "upload"), ("cpu:0", "download"), ("sim:0", "upload"), ("sim:0", "download")]
    {
        let on_track = slices.iter().filter(|it| it.0 == device && it.1.starts_with(stream));
        let bytes: u64 = on_track.map(|it| it.2["args"]["bytes"].as_u64().unwrap()).sum();
        // Uploads also write tuples' tables.
        assert!((SAMPLE_BYTES..2 * SAMPLE_BYTES).contains(&bytes), "{device} {stream}: {bytes}");
    }
}

#[test]
fn every_command_takes_it() {
    for (line, has_jobs) in [
        ("devices", false),
        ("shape f32[]", false),
        ("conformance --device sim --filter V7", true),
        ("bench u8[64] --device sim --operation copy --seconds 0", true),
    ] {
        let folder = Folder::new();
        folder.text(&format!("--trace trace.json {line}"));
        assert_eq!(!slices(&folder).is_empty(), has_jobs, "{line}");
    }
}

#[test]
fn a_failed_command_keeps_its_trace() {
    let folder = Folder::new();
    let line = format!("copy {SAMPLE} o.safetensors --via cpu,sim --route peer --trace trace.json");
    folder.command(&line).assert().code(1);
    assert!(slices(&folder).iter().any(|(_, _, slice)| slice["name"] == "upload"));
}

#[test]
fn a_bad_path_is_refused_before_the_work() {
    let line = format!("copy {SAMPLE} out.safetensors --via cpu --trace none/trace.json");
    Folder::new().refuses(&line, 1, "cannot write none/trace.json");
}

#[cfg(unix)]
#[test]
fn a_trace_to_redirected_output_loses_nothing() {
    let folder = Folder::new();
    folder.write("log", "earlier\n");
    let log = std::fs::File::options().append(true).open(folder.path("log")).unwrap();
    assert!(
        folder.process("shape f32[3] --trace /dev/stdout").stdout(log).status().unwrap().success()
    );
    let log = crate::utf8(&folder.read("log"));
    assert!(
        log.starts_with("earlier\n") && log.contains("f32[3]") && log.contains("traceEvents"),
        "{log}"
    );
}

#[cfg(unix)]
#[test]
fn a_link_stays_and_a_read_only_file_is_kept() {
    let folder = Folder::new();
    std::os::unix::fs::symlink("trace.json", folder.path("link")).unwrap();
    folder.text("shape f32[] --trace link");
    assert!(folder.path("link").is_symlink() && slices(&folder).is_empty());
    let read_only = std::os::unix::fs::PermissionsExt::from_mode(0o444);
    std::fs::set_permissions(folder.path("trace.json"), read_only).unwrap();
    folder.refuses("shape f32[] --trace link", 1, "read-only");
}
