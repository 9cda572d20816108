//! A file that appears whole, or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

/// Opened before the work, so that a bad path is found early, and written after it.
pub(crate) struct OutputFile {
    path: PathBuf,
    file: File,
    /// The temporary file, and the name that it takes at the end. A pipe or a device has neither.
    rename: Option<(TempPath, PathBuf)>,
}

/// Whether two paths lead to one file, which need not be there yet.
pub(crate) fn is_same(a: &Path, b: &Path) -> bool {
    let [a, b] = [a, b].map(|path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok());
    a.is_some() && a == b
}

/// Standard output or error, if it is the file `old`. Replacing that would lose what goes to it.
#[cfg(unix)]
fn standard_stream(old: &fs::Metadata) -> Option<File> {
    use std::os::fd::AsFd;
    use std::os::unix::fs::MetadataExt;
    let is_old = |own: fs::Metadata| (own.dev(), own.ino()) == (old.dev(), old.ino());
    let streams =
        [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    streams.into_iter().flatten().map(File::from).find(|file| file.metadata().is_ok_and(is_old))
}

impl OutputFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| format!("cannot write {}", path.display()))
    }

    fn open(path: &Path) -> io::Result<Self> {
        let old = fs::metadata(path).ok();
        #[cfg(unix)]
        if let Some(file) = old.as_ref().and_then(standard_stream) {
            return Ok(Self { path: path.into(), file, rename: None });
        }
        // Only a regular file is replaced. The system follows a link to nothing, and refuses a folder.
        let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if old.as_ref().map_or(is_folder || path.is_symlink(), |old| !old.is_file()) {
            let file = File::create(path)?;
            return Ok(Self { path: path.into(), file, rename: None });
        }
        if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
            return Err(io::Error::other("the file is read-only, so it is not replaced"));
        }
        // A symbolic link stays, and its target is replaced.
        let target = if old.is_some() { path.canonicalize() } else { std::path::absolute(path) }?;
        let folder = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let (file, temporary) = tempfile::Builder::new()
            .prefix(".tensorferry-")
            .make_in(folder, |path| File::create_new(path))?
            .into_parts();
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        Ok(Self { path: path.into(), file, rename: Some((temporary, target)) })
    }

    /// Has `contents` write the file, and then puts it in place.
    pub(crate) fn write(self, contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let Self { path, file, rename } = self;
        let write = || -> Result<()> {
            let mut writer = BufWriter::new(file);
            contents(&mut writer)?;
            let file = writer.into_inner().map_err(io::IntoInnerError::into_error)?;
            if let Some((temporary, target)) = rename {
                file.sync_all()?;
                drop(file);
                temporary.persist(target).map_err(|failure| failure.error)?;
            }
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
