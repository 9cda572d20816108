//! Replacing a file all at once, or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::Cause;

/// A file beside the destination, which is deleted unless it is finished.
pub(super) struct Output {
    temporary: NamedTempFile,
    destination: PathBuf,
}

impl Output {
    pub(super) fn create(path: &Path) -> Result<Self, Cause> {
        let permissions = match fs::metadata(path) {
            Ok(old) if !old.is_file() => {
                return Err(Cause::content("this is not a regular file, so it is not replaced"));
            }
            Ok(old) if old.permissions().readonly() => {
                let reason = "the file is read-only, so it is not replaced";
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, reason).into());
            }
            Ok(old) => Some(old.permissions()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let destination = follow_links(std::path::absolute(path)?)?;
        let folder = destination.parent().unwrap_or(&destination);
        let mut builder = tempfile::Builder::new();
        builder.prefix("tensorferry-").suffix(".tmp");
        // A temporary file is private, where a new file gets whatever the umask allows.
        #[cfg(unix)]
        if permissions.is_none() {
            builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        }
        let temporary = builder.tempfile_in(folder).map_err(|error| {
            let kind = error.kind();
            let why = match kind {
                io::ErrorKind::NotFound => "there is no such folder; create it first".into(),
                _ => kind.to_string(),
            };
            io::Error::new(kind, format!("cannot create a file in {}: {why}", folder.display()))
        })?;
        if let Some(permissions) = permissions {
            // Some file systems have no permissions to set, and then there are none to keep.
            _ = temporary.as_file().set_permissions(permissions);
        }
        Ok(Self { temporary, destination })
    }

    pub(super) fn file(&self) -> &File {
        self.temporary.as_file()
    }

    pub(super) fn finish(self, sync: bool) -> Result<(), Cause> {
        if sync {
            self.file().sync_all()?;
        }
        self.temporary.persist(&self.destination).map_err(|failure| failure.error)?;
        Ok(())
    }
}

/// Where `path` leads. Unlike `canonicalize`, it follows a link to a file that is not there yet.
fn follow_links(mut path: PathBuf) -> io::Result<PathBuf> {
    /// Linux's own limit.
    const MOST_LINKS: usize = 40;
    for _ in 0..=MOST_LINKS {
        if !path.is_symlink() {
            return Ok(path);
        }
        let target = fs::read_link(&path)?;
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}
