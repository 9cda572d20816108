//! The index alone decides which shard a tensor comes from.

use std::fs;

use tempfile::TempDir;
use tensorferry_checkpoint::{Reader, load};

use crate::*;

const INDEX: &str = "model.safetensors.index.json";
const MAP: &str =
    r#"{"weight_map":{"c":"3.safetensors","a":"1.safetensors","b":"./2.safetensors"}}"#;

/// Three shards, of which two also hold stale tensors that the index does not take from them.
fn model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let shard = |name: &str| folder.path().join(name);
    write_vectors(&shard("1.safetensors"), &[("b", vec![99]), ("a", vec![1])]);
    write_vectors(&shard("2.safetensors"), &[("b", vec![2, 2])]);
    write_vectors(&shard("3.safetensors"), &[("c", vec![3]), ("a", vec![99]), ("d", vec![99])]);
    fs::write(shard(INDEX), MAP).unwrap();
    folder
}

#[track_caller]
fn assert_loads(path: &Path) {
    let weights = load(path, &cpu()).unwrap();
    let found: Vec<_> = weights.iter().map(|(name, buffer)| (name, host_bytes(buffer))).collect();
    assert_eq!(found, [("a", vec![1]), ("b", vec![2, 2]), ("c", vec![3])]);
}

#[test]
fn the_index_decides_however_it_is_formatted() {
    let folder = model();
    let index = folder.path().join(INDEX);
    for json in [
        MAP.to_owned(),
        format!("\u{feff}{}\r\n", MAP.replace(',', ",\r\n\t").replace(':', " : ")),
        MAP.replace("./", ".\\/").replace("\"a\"", "\"\\u0061\""),
        MAP.replacen('{', r#"{"metadata":{"total_size":4.0,"weight_map":{"a":"no"}},"#, 1),
    ] {
        fs::write(&index, json).unwrap();
        assert_loads(&index);
        assert_loads(folder.path());
    }
    let files = ["1", "2", "3"].map(|name| folder.path().join(format!("{name}.safetensors")));
    assert!(Reader::open(&index).unwrap().files().eq(&files));
}

#[cfg(unix)]
#[test]
fn a_cache_of_symbolic_links_loads() {
    let (source, cache) = (model(), tempfile::tempdir().unwrap());
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshots/abc"));
    fs::create_dir(&blobs).unwrap();
    fs::create_dir_all(&snapshot).unwrap();
    for (entry, hash) in fs::read_dir(source.path()).unwrap().map(Result::unwrap).zip(0..) {
        fs::copy(entry.path(), blobs.join(format!("{hash}"))).unwrap();
        let link = snapshot.join(entry.file_name());
        std::os::unix::fs::symlink(format!("../../blobs/{hash}"), link).unwrap();
    }
    assert_loads(&snapshot);
    assert_loads(&snapshot.join(INDEX));
}

#[test]
fn a_missing_shard_or_tensor_is_named() {
    let (folder, device) = (model(), cpu());
    let second = folder.path().join("2.safetensors");
    write_vectors(&second, &[("other", vec![2])]);
    assert_refused(load(folder.path(), &device), &second, "lacks tensor \"b\"");
    fs::remove_file(&second).unwrap();
    assert_refused(load(folder.path(), &device), &second, "missing");
    assert_eq!(device.stats().driver_allocations(), 0);
}

#[test]
fn a_wrong_index_is_refused() {
    let outer = model();
    let folder = outer.path().join("inner");
    fs::create_dir_all(folder.join("sub")).unwrap();
    let index = folder.join(INDEX);
    let map = |shard: &str| format!(r#"{{"weight_map":{{"a":{shard:?}}}}}"#);
    for (json, cause) in [
        (map("../1.safetensors"), "leaves the model's folder"),
        (map("sub/../../1.safetensors"), "leaves the model's folder"),
        (map(outer.path().join("1.safetensors").to_str().unwrap()), "leaves the model's folder"),
        (map(""), "not a file name"),
        (r#"{"weight_map":{"a":1}}"#.into(), "not a file name"),
        (r#"{"hidden_size":768}"#.into(), "no \"weight_map\""),
        (MAP[..30].into(), "not JSON"),
    ] {
        fs::write(&index, json).unwrap();
        assert_refused(load(&folder, &cpu()), &index, cause);
    }
}

#[test]
fn a_folder_without_an_index_loads_only_when_it_is_clear_what_is_meant() {
    let folder = tempfile::tempdir().unwrap();
    let (path, device) = (folder.path(), cpu());
    let add = |name: &str, value| write_vectors(&path.join(name), &[("a", vec![value])]);
    let value = || host_bytes(load(path, &device).unwrap().get("a").unwrap());
    add("pytorch_model.bin", 0);
    assert_refused(load(path, &device), path, "\"pytorch_model.bin\" is a PyTorch pickle");
    add("model-00001-of-00002.safetensors", 1);
    assert_refused(load(path, &device), path, "no model.safetensors.index.json");
    fs::remove_file(path.join("model-00001-of-00002.safetensors")).unwrap();
    add("adapter.safetensors", 2);
    add("._adapter.safetensors", 0);
    assert_eq!(value(), [2]);
    add("other.safetensors", 3);
    assert_refused(load(path, &device), path, "several checkpoints");
    add("model.safetensors", 4);
    assert_eq!(value(), [4]);
}

fn many_shards(count: u16) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let entry = |shard: u16| {
        let tensor = (shard.to_string(), shard.to_le_bytes().to_vec());
        write_vectors(&folder.path().join(format!("{shard:04}")), &[tensor]);
        format!(r#""{shard}":"{shard:04}""#)
    };
    let map = (0..count).map(entry).collect::<Vec<_>>().join(",");
    fs::write(folder.path().join(INDEX), format!(r#"{{"weight_map":{{{map}}}}}"#)).unwrap();
    folder
}

#[test]
fn thousands_of_shards_keep_few_files_open() {
    let folder = many_shards(2000);
    let reader = Reader::open(folder.path()).unwrap();
    let weights = reader.load(&cpu()).unwrap();
    assert_eq!(weights.len(), 2000);
    for (name, buffer) in weights.iter() {
        assert_eq!(host_bytes(buffer), name.parse::<u16>().unwrap().to_le_bytes());
    }
    #[cfg(target_os = "linux")]
    {
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = links.filter_map(|link| fs::read_link(link.path()).ok());
        assert!(targets.filter(|target| target.starts_with(folder.path())).count() <= 16);
    }
}

#[test]
fn a_closed_shard_that_is_replaced_fails_the_load() {
    let folder = many_shards(40);
    let reader = Reader::open(folder.path()).unwrap();
    let (first, new) = (folder.path().join("0000"), folder.path().join("new"));
    write_vectors(&new, &[("0", vec![7, 7])]);
    let modified = fs::metadata(&first).unwrap().modified().unwrap();
    // Only Unix tells files apart by more than their size and time.
    let modified = if cfg!(unix) { modified } else { std::time::UNIX_EPOCH };
    fs::File::options().write(true).open(&new).unwrap().set_modified(modified).unwrap();
    fs::rename(&new, &first).unwrap();
    assert_refused(reader.load(&cpu()).unwrap().ready().wait(), &first, "changed or replaced");
}

#[test]
fn a_tensor_that_the_index_puts_in_two_shards_is_refused() {
    let folder = model();
    let index = folder.path().join(INDEX);
    fs::write(&index, MAP.replace("}}", r#","a":"1.safetensors"}}"#)).unwrap();
    assert_loads(&index);
    fs::write(&index, MAP.replace("}}", r#","a":"3.safetensors"}}"#)).unwrap();
    assert_refused(load(&index, &cpu()), &index, r#""a" has two different entries"#);
}

#[test]
fn an_index_is_found_under_a_variant_name() {
    for name in ["unet.safetensors.index.fp16.json", "MODEL.SAFETENSORS.INDEX.JSON"] {
        let folder = model();
        fs::rename(folder.path().join(INDEX), folder.path().join(name)).unwrap();
        assert_loads(folder.path());
    }
}

#[test]
fn a_lone_shard_is_not_taken_for_the_model() {
    for names in [
        &["unet-00001-of-00002.fp16.safetensors"][..],
        &["model-00001-of-00002 (1).safetensors"],
        &["adapter.safetensors", "model-00002-of-00002.safetensors"],
    ] {
        let folder = tempfile::tempdir().unwrap();
        names.iter().for_each(|name| write_vectors(&folder.path().join(name), &[("a", vec![1])]));
        assert_refused(load(folder.path(), &cpu()), folder.path(), "the folder has shards");
    }
}
