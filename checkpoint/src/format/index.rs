//! Sharded models: finding a folder's checkpoint, and reading which shard has which tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::foreign;
use crate::error::Cause;
use crate::input::Input;

/// As for a safetensors header, which lists about as much for each tensor.
const MAX_INDEX: u64 = 100_000_000;

/// The index or the single file that stands for `folder`.
pub(crate) fn find_in(folder: &Path) -> Result<PathBuf, Cause> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let names = entries.collect::<Result<BTreeSet<_>, Cause>>()?;
    for ending in [".safetensors.index.json", ".safetensors"] {
        let usual = format!("model{ending}");
        // macOS leaves a hidden `._` twin beside each file that it copies.
        let found: Vec<_> = (names.iter().map(|name| (name, name.to_string_lossy())))
            .filter(|(_, text)| text.ends_with(ending) && !text.starts_with('.'))
            .collect();
        return match &found[..] {
            [] => continue,
            _ if found.iter().any(|(_, text)| *text == usual) => Ok(folder.join(usual)),
            [(_, text), ..] if is_one_of_several(text) => Err(Cause::content(format_args!(
                "the folder has shards such as {text:?}, but no model.safetensors.index.json; \
                 download that too"
            ))),
            [(name, _)] => Ok(folder.join(name)),
            [(_, first), (_, second), ..] => Err(Cause::content(format_args!(
                "the folder has several checkpoints, such as {first:?} and {second:?}; name one"
            ))),
        };
    }
    let is_pickle = |name: &&std::ffi::OsString| {
        ["bin", "pt", "pth", "ckpt"].iter().any(|own| super::has_extension(name.as_ref(), own))
    };
    let hint = names
        .iter()
        .find(is_pickle)
        .map(|name| format!("; if {name:?} is a PyTorch pickle, convert it to safetensors"));
    let is_cache = names.iter().any(|name| name == "snapshots");
    let hint = hint.or_else(|| is_cache.then(|| "; name one of the folders in snapshots".into()));
    Err(Cause::content(format_args!(
        "the folder has neither a model.safetensors.index.json nor a .safetensors file{}",
        hint.unwrap_or_default()
    )))
}

/// Whether a name ends as `model-00001-of-00003.safetensors` does.
fn is_one_of_several(name: &str) -> bool {
    let count = name.strip_suffix(".safetensors").and_then(|stem| stem.rsplit_once("-of-"));
    count.is_some_and(|(_, count)| count.parse().is_ok_and(|count: u64| count > 1))
}

/// The names of the tensors to take from each shard. Paths are relative to the index's folder.
pub(crate) fn read(path: &Path) -> Result<BTreeMap<PathBuf, BTreeSet<String>>, Cause> {
    let input = Input::open(path)?;
    foreign::refuse(&input.bytes(0, 64)?)?;
    if input.len() > MAX_INDEX {
        return Err(Cause::content(format_args!(
            "the index has {} bytes, but the limit is {MAX_INDEX}",
            input.len()
        )));
    }
    let bytes = input.bytes(0, input.len())?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let mut index: Value = serde_json::from_slice(json)
        .map_err(|error| Cause::content(format_args!("the index is not JSON in UTF-8: {error}")))?;
    let Some(Value::Object(map)) = index.get_mut("weight_map").map(Value::take) else {
        return Err(Cause::content(
            "this is not the index of a sharded model: it has no \"weight_map\" object",
        ));
    };
    let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, shard) in map {
        let path = shard_path(&shard).map_err(|fault| {
            Cause::content(format_args!("the shard of tensor {name:?}, {shard}, {fault}"))
        })?;
        shards.entry(path).or_default().insert(name);
    }
    Ok(shards)
}

/// Judges the text alone: a cache's folders are made of symbolic links that lead out of them.
fn shard_path(shard: &Value) -> Result<PathBuf, &'static str> {
    let mut path = PathBuf::new();
    for component in Path::new(shard.as_str().unwrap_or_default()).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            _ => return Err("leaves the model's folder; it must be relative, and without `..`"),
        }
    }
    if path.as_os_str().is_empty() { Err("is not a file name") } else { Ok(path) }
}
