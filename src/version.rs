//! A chunk's complete rows, as immutable files on the store.

use serde::{Deserialize, Serialize};

use crate::figures::{Digest, Figures};
use crate::interval::Interval;
use crate::schema::Field;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Parquet,
    Json,
    JsonGzip,
}

impl Format {
    /// Druid tells gzip by the name alone.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Parquet => "parquet",
            Self::Json => "json",
            Self::JsonGzip => "json.gz",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedFile {
    /// Relative to the store.
    pub key: String,
    pub rows: u64,
    pub bytes: u64,
    /// XXH3-64 of the bytes, in hexadecimal.
    pub checksum: String,
}

/// Rows that are safe on the store, and so may be published. With no files, it clears the chunk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    pub chunk: Interval,
    pub fields: Vec<Field>,
    pub format: Format,
    pub files: Vec<StagedFile>,
    pub figures: Figures,
    pub digest: Digest,
}

impl Staged {
    pub fn empty(chunk: Interval, fields: Vec<Field>, format: Format) -> Self {
        Self { chunk, fields, format, files: Vec::new(), figures: Figures::default(), digest: Digest::default() }
    }

    pub fn add(&mut self, file: StagedFile, figures: Figures, digest: Digest) {
        self.files.push(file);
        self.figures.add(figures);
        self.digest.add(digest);
    }

    pub fn rows(&self) -> u64 {
        self.figures.rows
    }

    /// Whether Druid could tell these rows from the other's.
    pub fn loads_like(&self, other: &Self) -> bool {
        let loaded = |field: &&Field| field.loaded;
        let same_fields = self.fields.iter().filter(loaded).eq(other.fields.iter().filter(loaded));
        self.figures == other.figures && self.digest.loaded == other.digest.loaded && (same_fields || self.rows() == 0)
    }
}

/// Staged rows that Druid was seen to serve.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// Counts from 1 in each chunk.
    pub number: u32,
    /// The version of the segments that held the rows. None if the chunk was empty without needing any.
    pub druid_version: Option<String>,
    pub staged: Staged,
}
