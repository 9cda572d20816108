//! The `bench` command: chooses the rows, and reports them.

mod dma;
mod memcpy;
mod operations;
mod timing;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::{Value, json};
use tensorferry::{Device, DeviceKind, DeviceOptions};

use self::dma::Way;
use self::timing::{Contender, Measurement};
use self::workload::Workload;
use crate::terminal::{self, Report};

/// 256 MiB, which no cache holds.
const DEFAULT_SHAPE: &str = "f32[8192,8192]";
/// 1 KiB.
const DEFAULT_LEAF: &str = "f32[256]";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Device shapes; the host side is row-major [default: f32[8192,8192], or f32[256] as a leaf]
    #[arg(value_name = "SHAPE")]
    shapes: Vec<String>,
    /// Time this device [default: all that are found, but the simulated ones]
    #[arg(long = "device", value_name = "DEVICE", value_delimiter = ',')]
    devices: Vec<String>,
    /// Move a tuple of N of each shape
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    leaves: Option<u64>,
    /// Time loading this checkpoint onto a newly opened device
    #[arg(long)]
    file: Option<PathBuf>,
    /// Time these operations [default: upload,download,copy, and load with --file]
    #[arg(long = "operation", value_name = "OPERATION", value_delimiter = ',')]
    operations: Vec<Operation>,
    /// Also time upload-pinned and download-pinned
    #[arg(long)]
    pinned: bool,
    /// Stage transfers even where the host could touch device memory
    #[arg(long)]
    staged: bool,
    /// Limit each device's staging memory [default: 64 MiB]
    #[arg(long, value_name = "BYTES")]
    staging_limit: Option<u64>,
    /// Spend about this long on each row, its limit included
    #[arg(long, default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Operation {
    Upload,
    Download,
    Copy,
    DownloadInto,
    UploadPinned,
    DownloadPinned,
    Load,
}

impl Operation {
    fn name(self) -> String {
        self.to_possible_value().expect("no variant is skipped").get_name().into()
    }

    fn way(self) -> Way {
        match self {
            Self::Upload | Self::UploadPinned | Self::Load => Way::Upload,
            Self::Download | Self::DownloadInto | Self::DownloadPinned => Way::Download,
            Self::Copy => Way::Within,
        }
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0 to 3600, such as 0.2")
}

impl Arguments {
    /// The operations to time on each shape.
    fn operations(&self) -> Vec<Operation> {
        use Operation::*;
        let chosen = |operation: &Operation| match operation {
            Load => false,
            _ if self.operations.contains(operation) => true,
            Upload | Download | Copy => self.operations.is_empty(),
            UploadPinned | DownloadPinned => self.pinned,
            DownloadInto => false,
        };
        Operation::value_variants().iter().copied().filter(chosen).collect()
    }

    fn shapes(&self) -> Vec<&str> {
        match self.leaves {
            _ if !self.shapes.is_empty() => self.shapes.iter().map(String::as_str).collect(),
            Some(_) => vec![DEFAULT_LEAF],
            None if self.file.is_some() => Vec::new(),
            None => vec![DEFAULT_SHAPE],
        }
    }

    fn device_options(&self) -> DeviceOptions {
        let options = DeviceOptions::new().force_staging(self.staged);
        self.staging_limit.into_iter().fold(options, DeviceOptions::staging_limit)
    }
}

/// One row that is about to be timed.
struct Trial<'a> {
    device: &'a Device,
    operation: Operation,
    budget: Duration,
}

impl Trial<'_> {
    /// Times `measured` in turns with the plain ways to move `bytes`.
    fn measure(&self, bytes: u64, measured: Contender<'_>) -> Result<Measurement> {
        let limits = match self.device.info().kind() {
            DeviceKind::Host => memcpy::contenders(bytes),
            _ => dma::contender(self.device.id(), self.operation.way(), bytes).map(|dma| vec![dma]),
        };
        let limits = limits.context("cannot set up the copy that gives the limit")?;
        timing::compare(bytes, measured, limits, self.budget)
    }
}

struct Row {
    device: String,
    operation: Operation,
    shape: String,
    leaves: usize,
    measurement: Measurement,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Report> {
    let parse = |text| workload::Spec::new(text, arguments.leaves);
    let specs = arguments.shapes().into_iter().map(parse).collect::<Result<Vec<_>>>()?;
    let open = |name: &String| tensorferry::open_with(name, arguments.device_options());
    let names = crate::devices::named_or_real(&arguments.devices)?;
    let devices = names.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let operations = arguments.operations();

    let total = devices.len() * specs.len() * operations.len();
    let bar = terminal::progress(total as u64, "{pos}/{len}");
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for device in &devices {
        for spec in &specs {
            let shape = terminal::escaped(&spec.label());
            let workload = match Workload::new(spec, device) {
                Ok(workload) => workload,
                Err(error) => {
                    failures.push(error.context(format!("{shape} on {device}")));
                    bar.inc(operations.len() as u64);
                    continue;
                }
            };
            for &operation in &operations {
                let title = format!("{} of {shape} on {device}", operation.name());
                bar.set_message(title.clone());
                let trial = Trial { device, operation, budget: arguments.seconds };
                match operations::run(&trial, &workload) {
                    Ok(measurement) => rows.push(Row {
                        device: device.id().into(),
                        operation,
                        shape: spec.element.to_string(),
                        leaves: spec.leaves(),
                        measurement,
                    }),
                    Err(error) => failures.push(error.context(title)),
                }
                bar.inc(1);
            }
            drop(workload);
            device.trim();
        }
    }
    if rows.is_empty() && failures.len() == 1 {
        return Err(failures.remove(0));
    }
    Ok(Report { failures, ..report(&rows) })
}

fn report(rows: &[Row]) -> Report {
    let describe = |row: &Row| {
        let Measurement { bytes, seconds, samples, limit, limit_seconds } = row.measurement;
        json!({
            "device": row.device,
            "operation": row.operation.name(),
            "shape": row.shape,
            "leaves": row.leaves,
            "bytes": bytes,
            "seconds": seconds,
            "samples": samples,
            "limit": limit,
            "limit_seconds": limit_seconds,
        })
    };
    let line = |row: &Row| {
        let Measurement { bytes, seconds, limit, limit_seconds, .. } = row.measurement;
        vec![
            row.device.clone(),
            row.operation.name(),
            row.shape.clone(),
            row.leaves.to_string(),
            terminal::size(bytes),
            terminal::time(seconds),
            terminal::speed(bytes, seconds),
            format!("{limit} {:>11}", terminal::speed(bytes, limit_seconds)),
            format!("{:.2}", limit_seconds / seconds),
        ]
    };
    let header =
        ["device", "operation", "shape", "leaves", "size", "time", "speed", "limit", "of limit"];
    let json = json!({"results": rows.iter().map(describe).collect::<Value>()});
    Report::new(json, terminal::table(&header, 3, rows.iter().map(line)))
}
