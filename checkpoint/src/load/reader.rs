//! A checkpoint whose headers have been read and checked.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use tensorferry_core::{ArrayShape, Device, Result};

use super::{LoadOptions, source};
use crate::Checkpoint;
use crate::error::Cause;
use crate::format::{self, Header, Metadata, Stored, index};
use crate::input::{Input, Inputs};

/// One tensor of a [`Reader`].
#[derive(Debug, Clone)]
pub struct TensorInfo {
    pub(super) stored: Stored,
    /// Its file's number in the reader's inputs.
    pub(super) file: usize,
}

impl TensorInfo {
    /// Its name. The array of a `.npy` file is named after the file, without the extension.
    pub fn name(&self) -> &str {
        &self.stored.name
    }

    /// Its shape, with the layout that it has in the file: column-major for Fortran order, and
    /// packed for sub-byte types.
    pub fn shape(&self) -> &ArrayShape {
        &self.stored.shape
    }
}

/// An open checkpoint: what it holds, before any data is read. It can be loaded many times.
pub struct Reader {
    pub(super) path: PathBuf,
    pub(super) inputs: Arc<Inputs>,
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) metadata: Metadata,
}

impl Reader {
    /// Opens a safetensors file, a `.npy` file, a model's index (`*.json`) or a model's folder, and
    /// checks every header against its file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            path = index::find_in(&path).map_err(|cause| cause.at(&path))?;
        }
        let mut found = Found::default();
        if format::has_extension(&path, "json") {
            found.add_shards(&path)?;
        } else {
            let (file, header) = found.open(&path).map_err(|cause| cause.at(&path))?;
            found.add(file, header);
        }
        let Found { inputs, tensors, metadata } = found;
        Ok(Self { path, inputs: Arc::new(inputs), tensors, metadata })
    }

    /// The tensors, in the order of their data: shard by shard, with shards in order of name.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The free text of a safetensors header. Where shards disagree on a key, the first one wins.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        format::pairs(&self.metadata)
    }

    /// The files that hold the tensors, in order.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.tensors.chunk_by(|a, b| a.file == b.file).map(|run| self.inputs.path(run[0].file))
    }

    /// Starts loading every tensor, as [`load`](crate::load) does.
    pub fn load(&self, device: &Device) -> Result<Checkpoint> {
        self.load_with(device, &LoadOptions::new())
    }

    /// [`load`](Self::load) with choices for each tensor, or a progress callback.
    pub fn load_with(&self, device: &Device, options: &LoadOptions<'_>) -> Result<Checkpoint> {
        source::start(self, device, options).map_err(|cause| cause.at(&self.path))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reader({:?}, {} tensors)", self.path, self.tensors.len())
    }
}

/// What the files opened so far hold.
#[derive(Default)]
struct Found {
    inputs: Inputs,
    tensors: Vec<TensorInfo>,
    metadata: Metadata,
}

impl Found {
    fn open(&mut self, path: &Path) -> Result<(usize, Header), Cause> {
        let input = Input::open(path)?;
        let header = format::read_header(path, &input)?;
        Ok((self.inputs.add(path, input)?, header))
    }

    fn add(&mut self, file: usize, header: Header) {
        self.tensors.extend(header.tensors.into_iter().map(|stored| TensorInfo { stored, file }));
        if let Some(pairs) = header.metadata {
            let merged = self.metadata.get_or_insert_default();
            pairs.into_iter().for_each(|(key, value)| _ = merged.entry(key).or_insert(value));
        }
    }

    /// Takes from each shard exactly the tensors that the index puts there.
    fn add_shards(&mut self, index: &Path) -> Result<()> {
        // The folder as named, since the index may itself be a link into a cache.
        let folder = index.parent().unwrap_or(Path::new(""));
        for (shard, mut wanted) in index::read(index).map_err(|cause| cause.at(index))? {
            let path = folder.join(shard);
            let (file, mut header) =
                self.open(&path).map_err(|cause| explain_missing(cause).at(&path))?;
            header.tensors.retain(|tensor| wanted.remove(&tensor.name));
            if let Some(name) = wanted.first() {
                let reason = format_args!(
                    "the shard lacks tensor {name:?}, which the index puts in it; \
                     download the index and the shards of one revision"
                );
                return Err(Cause::content(reason).at(&path));
            }
            self.add(file, header);
        }
        Ok(())
    }
}

fn explain_missing(cause: Cause) -> Cause {
    match cause {
        Cause::Io(error) if error.kind() == io::ErrorKind::NotFound => Cause::Io(io::Error::new(
            error.kind(),
            "the index names this shard, but it is missing; download it too",
        )),
        cause => cause,
    }
}
