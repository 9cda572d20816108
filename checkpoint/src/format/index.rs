//! Sharded models: finding a folder's checkpoint, and reading which shard has which tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde_json::value::RawValue;

use super::foreign;
use super::json::Object;
use crate::error::Cause;
use crate::input::Input;

/// As for a safetensors header, which lists about as much for each tensor.
const MAX_INDEX: u64 = 100_000_000;

/// The index or the single file that stands for `folder`.
pub(crate) fn find_in(folder: &Path) -> Result<PathBuf, Cause> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let names = entries.collect::<Result<BTreeSet<_>, Cause>>()?;
    let is_index: fn(&str) -> bool =
        |name| name.contains(".safetensors.index.") && name.ends_with(".json");
    let is_single: fn(&str) -> bool = |name| name.ends_with(".safetensors");
    for (usual, is_like) in
        [("model.safetensors.index.json", is_index), ("model.safetensors", is_single)]
    {
        // macOS leaves a hidden `._` twin beside each file that it copies.
        let found: Vec<_> = (names.iter().map(|name| (name, name.to_string_lossy())))
            .filter(|(_, text)| is_like(&text.to_lowercase()) && !text.starts_with('.'))
            .collect();
        return match &found[..] {
            [] => continue,
            _ if found.iter().any(|(_, text)| text == usual) => Ok(folder.join(usual)),
            _ if let Some((_, text)) = found.iter().find(|(_, text)| is_one_of_several(text)) => {
                Err(Cause::content(format_args!(
                    "the folder has shards such as {text:?}, but no model.safetensors.index.json \
                     or other index; download that too"
                )))
            }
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

/// Whether a name is numbered as `model-00001-of-00003.safetensors` is, whatever follows the count.
fn is_one_of_several(name: &str) -> bool {
    let Some((before, after)) = name.rsplit_once("-of-") else { return false };
    let count = after.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    before.ends_with(|c: char| c.is_ascii_digit())
        && count.parse().is_ok_and(|count: u64| count > 1)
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
    let bad = |error: serde_json::Error| match error.is_data() {
        true => Cause::content(format_args!("this is not the index of a sharded model: {error}")),
        false => Cause::content(format_args!("the index is not JSON in UTF-8: {error}")),
    };
    let Object(index) = serde_json::from_slice(json).map_err(bad)?;
    let Some(map) = index.get("weight_map").filter(|map| map.get().starts_with('{')) else {
        return Err(Cause::content(
            "this is not the index of a sharded model: it has no \"weight_map\" object",
        ));
    };
    let Object(map) = serde_json::from_str(map.get()).map_err(bad)?;
    let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, shard) in map {
        let path = shard_path(shard).map_err(|fault| {
            Cause::content(format_args!("the shard of tensor {name:?}, {shard}, {fault}"))
        })?;
        shards.entry(path).or_default().insert(name);
    }
    Ok(shards)
}

/// Judges the text alone: a cache's folders are made of symbolic links that lead out of them.
fn shard_path(shard: &RawValue) -> Result<PathBuf, &'static str> {
    let mut path = PathBuf::new();
    let text: String = serde_json::from_str(shard.get()).unwrap_or_default();
    for component in Path::new(&text).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            _ => return Err("leaves the model's folder; it must be relative, and without `..`"),
        }
    }
    if path.as_os_str().is_empty() { Err("is not a file name") } else { Ok(path) }
}
