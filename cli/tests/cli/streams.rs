//! Standard output and standard error, for every command.

use crate::{Folder, SAMPLE, utf8};

#[test]
fn help_succeeds_and_wrong_usage_exits_with_two() {
    let folder = Folder::new();
    let help = folder.text("--help");
    for command in ["devices", "shape", "copy", "conformance", "bench"] {
        assert!(
            help.contains(command) && folder.text(&format!("{command} -h")).contains("--trace")
        );
    }
    assert_eq!(folder.text("--version"), format!("tensorferry {}\n", env!("CARGO_PKG_VERSION")));
    folder.refuses("", 2, "Usage");
    folder.refuses("ferry", 2, "ferry");
    folder.refuses("devices --all", 2, "--all");
}

#[test]
fn closed_pipes_change_no_exit_status() {
    let copy = format!("copy {SAMPLE} out.safetensors --via cpu,sim --json");
    for (line, status) in [("devices", 0), ("--help", 0), (&copy, 0), ("shape x", 1), ("x", 2)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let folder = Folder::new();
        let mut process = folder.process(line);
        process.env("RUST_LOG", "debug").stdout(writer.try_clone().unwrap()).stderr(writer);
        assert_eq!(process.status().unwrap().code(), Some(status), "{line}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let (folder, full) = (Folder::new(), std::fs::File::options().write(true).open("/dev/full"));
    let output = folder.process("shape f32[]").stdout(full.unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(utf8(&output.stderr).contains("cannot write to standard output"));
}

#[cfg(unix)]
#[test]
fn control_characters_in_names_are_spelled_out() {
    let name = "a\u{1b}[2J\u{9b}\u{202e}b";
    for line in [
        format!("shape {name}"),
        format!("{name} --json"),
        format!("copy {name} out.npy"),
        format!("copy {SAMPLE} {name}.safetensors --via cpu"),
        format!("copy {SAMPLE} out.safetensors --layout {name}"),
        format!("conformance --device {name}"),
        format!("bench --device {name}"),
        format!("devices --trace none/{name}"),
    ] {
        let output = Folder::new().command(&line).output().unwrap();
        let shown = utf8(&output.stdout) + &utf8(&output.stderr);
        assert!(
            !shown.is_empty() && !shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']),
            "{shown:?}"
        );
    }
}

#[test]
fn logs_go_to_standard_error_and_leave_the_json_whole() {
    let line = format!("copy {SAMPLE} out.safetensors --via cpu,sim --json");
    let run = Folder::new().command(&line).env("RUST_LOG", "tensorferry=debug").assert().success();
    let report: serde_json::Value = serde_json::from_slice(&run.get_output().stdout).unwrap();
    assert_eq!(report["tensors"], 7);
    let logs = utf8(&run.get_output().stderr);
    assert!(logs.contains(r#"device="sim:0""#) && logs.contains(r#"route="host""#), "{logs}");
}
