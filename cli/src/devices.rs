//! The `devices` command, and the devices that other commands use by default.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tensorferry::shape::MAX_SIZE;
use tensorferry::{DeviceInfo, DeviceKind};

use crate::terminal::{self, Report};

pub(crate) fn run() -> Report {
    let found = tensorferry::devices();
    let unavailable = found.unavailable.iter();
    let json = json!({
        "devices": found.devices.iter().map(describe).collect::<Value>(),
        "unavailable": unavailable
            .clone()
            .map(|missing| json!({"backend": missing.backend, "reason": missing.reason}))
            .collect::<Value>(),
    });
    let row = |info: &DeviceInfo| {
        let memory = info.total_memory().map_or("-".into(), terminal::size);
        vec![info.id().into(), info.kind().to_string(), info.description().into(), memory]
    };
    let header = ["device", "kind", "description", "memory"];
    let mut text = terminal::table(&header, 3, found.devices.iter().map(row));
    if !found.unavailable.is_empty() {
        let rows = unavailable.map(|it| vec![it.backend.to_string(), it.reason.to_string()]);
        text = text + "\n" + &terminal::table(&["unavailable", "reason"], 2, rows);
    }
    Report::new(json, text)
}

fn describe(info: &DeviceInfo) -> Value {
    json!({
        "id": info.id(),
        "kind": info.kind().to_string(),
        "description": info.description(),
        "total_memory": info.total_memory(),
        "largest_allocation": Some(info.largest_allocation()).filter(|&bytes| bytes < MAX_SIZE),
        "memory_spaces": info.memory_spaces().iter().map(|space| space.id()).collect::<Value>(),
    })
}

/// The devices that the user named, or else every one found that is not simulated.
pub(crate) fn named_or_real(named: &[String]) -> Result<Vec<String>> {
    if !named.is_empty() {
        return Ok(named.to_vec());
    }
    let found = tensorferry::devices().devices;
    let real = found.iter().filter(|info| info.kind() != DeviceKind::Simulated);
    let names: Vec<_> = real.map(|info| info.id().to_owned()).collect();
    ensure!(!names.is_empty(), "no device was found; `tensorferry devices` says why");
    Ok(names)
}
