//! A store in a folder. A file appears under its name only when it is whole and on disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tempfile::NamedTempFile;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::Object;
use super::upload::Piece;
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Folder {
    pub root: PathBuf,
}

impl Folder {
    pub async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.at(key, |path| unless_missing(fs::read(path))).await.map(|bytes| bytes.map(Bytes::from))
    }

    pub async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.at(key, move |path| {
            let mut file = temporary(path)?;
            file.write_all(&bytes)?;
            match reveal(file, path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                revealed => revealed.map(|()| true),
            }
        })
        .await
    }

    /// The lock is held only while the old content is compared and the new is renamed into its place.
    pub async fn replace(&self, key: &str, old: Bytes, new: Bytes) -> Result<bool> {
        self.at(key, move |path| {
            let mut file = temporary(path)?;
            file.write_all(&new)?;
            file.as_file().sync_all()?;
            let lock = File::options().create(true).append(true).open(path.with_extension("lock"))?;
            lock.lock()?;
            let is_as_read = unless_missing(fs::read(path))?.is_some_and(|now| now == old);
            if is_as_read {
                file.persist(path)?;
            }
            Ok(is_as_read)
        })
        .await
    }

    pub async fn upload(&self, key: &str, mut pieces: mpsc::UnboundedReceiver<Piece>) -> Result<()> {
        self.at(key, move |path| {
            let mut file = temporary(path)?;
            while let Some(piece) = pieces.blocking_recv() {
                file.write_all(&piece.bytes)?;
                if piece.is_last {
                    return reveal(file, path);
                }
            }
            Ok(())
        })
        .await
    }

    pub async fn list(&self, folder: &str, after: &str, limit: usize) -> Result<Vec<String>> {
        let entries = self.at(folder, |path| unless_missing(fs::read_dir(path))?.into_iter().flatten().collect()).await;
        let entries: Vec<fs::DirEntry> = entries?;
        let names = entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<String> = names.filter(|name| name.as_str() > after && !name.starts_with('.')).collect();
        names.sort();
        names.truncate(limit);
        Ok(names)
    }

    pub async fn objects(&self, prefix: &str) -> Result<Vec<Object>> {
        let (root, prefix) = (self.root.clone(), prefix.to_owned());
        self.at("", move |_| {
            let pattern = glob::Pattern::escape(&root.join(&prefix).to_string_lossy());
            let paths = [format!("{pattern}*"), format!("{pattern}*/**/*")].map(|pattern| glob::glob(&pattern));
            let mut objects = Vec::new();
            for path in paths.into_iter().flatten().flatten() {
                let path = path?;
                let Some(metadata) = unless_missing(path.metadata())?.filter(fs::Metadata::is_file) else { continue };
                let key = path.strip_prefix(&root).unwrap_or(&path).to_string_lossy().into_owned();
                objects.push(Object {
                    key,
                    bytes: metadata.len(),
                    stamp: format!("{} {}.{}", metadata.len(), metadata.ctime(), metadata.ctime_nsec()),
                });
            }
            Ok(objects)
        })
        .await
    }

    pub async fn open_file(&self, key: &str) -> Result<File> {
        self.at(key, |path| File::open(path)).await
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        self.at(key, |path| {
            unless_missing(fs::remove_file(path))?;
            // Each run writes into folders of its own, so one that is empty now is of no more use.
            path.parent().map(fs::remove_dir);
            Ok(())
        })
        .await
    }

    async fn at<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.root.join(key);
        let describe = |path: &Path, error: io::Error| {
            let message = format!("cannot use {}: {error}", path.display());
            match error.kind() {
                ErrorKind::PermissionDenied | ErrorKind::NotADirectory | ErrorKind::ReadOnlyFilesystem => {
                    Error::usage(message)
                }
                _ => Error::unavailable(message),
            }
        };
        spawn_blocking(move || work(&path).map_err(|error| describe(&path, error))).await?
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn temporary(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // Druid often runs as another user, so the umask decides who may read.
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)
}

fn reveal(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
