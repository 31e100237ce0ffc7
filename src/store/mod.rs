//! Objects in an S3 bucket or a folder, behind one set of calls.

mod folder;
mod s3;
mod upload;

use std::path::PathBuf;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

pub use upload::{PIECE_BYTES, Upload, Uploads};

use crate::error::{Error, Result};
use crate::job::Location;

/// How many small requests to have under way at once.
pub const PARALLEL_REQUESTS: usize = 16;

#[derive(Clone)]
pub enum Store {
    Folder(folder::Folder),
    S3(s3::S3),
}

/// Where another program finds an object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    Path(PathBuf),
    Object { bucket: String, key: String },
}

#[derive(Debug, Clone)]
pub struct Object {
    pub key: String,
    /// Changes whenever the content does.
    pub stamp: String,
    pub bytes: u64,
}

/// An object's content, with what the store knows that content by.
pub struct Tagged {
    pub bytes: Bytes,
    tag: String,
}

pub struct Unfinished {
    pub key: String,
    id: String,
}

impl Store {
    pub async fn open(location: &Location) -> Self {
        match location {
            Location::Folder(root) => Self::Folder(folder::Folder { root: root.clone() }),
            Location::S3(bucket) => Self::S3(s3::S3::connect(bucket).await),
        }
    }

    pub fn address(&self, key: &str) -> Address {
        match self {
            Self::Folder(folder) => Address::Path(folder.root.join(key)),
            Self::S3(s3) => Address::Object { bucket: s3.bucket.clone(), key: s3.full_key(key) },
        }
    }

    /// Of an S3-compatible store.
    pub fn endpoint(&self) -> Option<&str> {
        if let Self::S3(s3) = self { s3.endpoint.as_deref() } else { None }
    }

    pub async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        match self {
            Self::Folder(folder) => folder.get(key).await,
            Self::S3(s3) => Ok(s3.get(key).await?.map(|tagged| tagged.bytes)),
        }
    }

    pub async fn get_tagged(&self, key: &str) -> Result<Option<Tagged>> {
        match self {
            Self::Folder(folder) => Ok(folder.get(key).await?.map(|bytes| Tagged { bytes, tag: String::new() })),
            Self::S3(s3) => s3.get(key).await,
        }
    }

    /// Writes an object only if it is still as it was read, or still missing. After a lost reply, false may be wrong.
    pub async fn replace(&self, key: &str, old: Option<&Tagged>, bytes: Bytes) -> Result<bool> {
        match (self, old) {
            (Self::Folder(folder), None) => folder.create(key, bytes).await,
            (Self::Folder(folder), Some(old)) => folder.replace(key, old.bytes.clone(), bytes).await,
            (Self::S3(s3), _) => s3.put_if(key, old.map(|old| old.tag.as_str()), bytes).await,
        }
    }

    /// Refuses a store that lets a write through whose condition is false. The object must exist, with these bytes.
    pub async fn check_conditions(&self, key: &str, bytes: Bytes) -> Result<()> {
        let Self::S3(s3) = self else { return Ok(()) };
        let wrong_tag = format!("\"{}\"", "0".repeat(32));
        match tokio::try_join!(s3.put_if(key, None, bytes.clone()), s3.put_if(key, Some(&wrong_tag), bytes))? {
            (false, false) => Ok(()),
            (ignores_none_match, _) => Err(Error::usage(format!(
                "the store ignores {} on PUT, so two runs could both publish",
                if ignores_none_match { "If-None-Match" } else { "If-Match" }
            ))
            .note("Use AWS S3, R2, MinIO from September 2025, SeaweedFS from 4.18, or a folder.")),
        }
    }

    /// Multipart uploads that were begun under a prefix and never finished.
    pub async fn unfinished(&self, prefix: &str) -> Result<Vec<Unfinished>> {
        if let Self::S3(s3) = self { s3.unfinished(prefix).await } else { Ok(Vec::new()) }
    }

    pub async fn abort(&self, upload: &Unfinished) -> Result<()> {
        if let Self::S3(s3) = self { s3.abort(upload).await } else { Ok(()) }
    }

    /// Writes an object only if there is none, and says whether it did.
    ///
    /// The bytes must be unique to the caller: after a lost reply, they are how it knows its own write.
    pub async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        Ok(self.replace(key, None, bytes.clone()).await? || self.get(key).await? == Some(bytes))
    }

    /// Fails unless an object can be written. Leave to delete it is not needed.
    pub async fn probe(&self, key: &str) -> Result<()> {
        self.create(key, Bytes::from_static(b"probe")).await?;
        self.delete(&[key.to_owned()]).await.or(Ok(()))
    }

    /// The first `limit` names in a folder of the store that sort after `after`.
    pub async fn list(&self, folder: &str, after: &str, limit: usize) -> Result<Vec<String>> {
        match self {
            Self::Folder(root) => root.list(folder, after, limit).await,
            Self::S3(s3) => s3.list(folder, after, limit).await,
        }
    }

    /// Every object whose key starts with `prefix`.
    pub async fn objects(&self, prefix: &str) -> Result<Vec<Object>> {
        match self {
            Self::Folder(folder) => folder.objects(prefix).await,
            Self::S3(s3) => s3.objects(prefix).await,
        }
    }

    /// An object as a local file, which for S3 is a temporary copy.
    pub async fn open_file(&self, object: &Object) -> Result<std::fs::File> {
        match self {
            Self::Folder(folder) => folder.open_file(&object.key).await,
            Self::S3(s3) => s3.download(&object.key).await,
        }
    }

    /// An object that does not exist counts as deleted.
    pub async fn delete(&self, keys: &[String]) -> Result<()> {
        let delete = async |key| match self {
            Self::Folder(folder) => folder.delete(key).await,
            Self::S3(s3) => s3.delete(key).await,
        };
        stream::iter(keys.iter().map(String::as_str))
            .map(delete)
            .buffer_unordered(PARALLEL_REQUESTS)
            .try_collect()
            .await
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Object { bucket, key } => write!(f, "s3://{bucket}/{key}"),
        }
    }
}
