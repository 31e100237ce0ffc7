//! A chunk's complete rows, as immutable files on the store.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::figures::{Digest, Figures};
use crate::interval::Interval;
use crate::schema::{Column, Field, Schema};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// How many there were before they were grouped or clustered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows_in: Option<u64>,
}

impl Staged {
    pub fn empty(chunk: Interval, fields: Vec<Field>, format: Format) -> Self {
        Self {
            chunk,
            fields,
            format,
            files: Vec::new(),
            figures: Figures::default(),
            digest: Digest::default(),
            rows_in: None,
        }
    }

    pub fn add(&mut self, files: Vec<StagedFile>, figures: Figures, digest: Digest) {
        self.files.extend(files);
        self.figures.add(figures);
        self.digest.add(digest);
    }

    pub fn rows(&self) -> u64 {
        self.figures.rows
    }

    pub fn rows_before_shaping(&self) -> u64 {
        self.rows_in.unwrap_or(self.rows())
    }

    /// A field of these rows that holds one of the schema's columns in another form. A merge would lose its values.
    pub fn outdated_field(&self, schema: &Schema) -> Option<&Field> {
        let is_outdated = |own: &&Field| {
            let is_scaled = |column: &&Column| {
                own.name
                    .strip_prefix(&column.name)
                    .and_then(|rest| rest.strip_prefix("_e")?.parse::<u8>().ok())
                    .is_some()
            };
            let is_still_pinned = schema.columns.iter().any(|column| column.name == own.name || is_scaled(&column));
            is_still_pinned && schema.fields().iter().all(|field| (&field.name, field.kind) != (&own.name, own.kind))
        };
        self.fields.iter().find(is_outdated).filter(|_| self.rows() > 0)
    }

    /// Whether the target could tell these rows from the other's.
    pub fn loads_like(&self, other: &Self) -> bool {
        let loaded = |field: &&Field| field.loaded;
        let same_fields = self.fields.iter().filter(loaded).eq(other.fields.iter().filter(loaded));
        self.figures == other.figures && self.digest.loaded == other.digest.loaded && (same_fields || self.rows() == 0)
    }
}

/// Staged rows with their place in a chunk's history. The ledger takes one only once it is verified.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// Counts from 1 in each chunk.
    pub number: u32,
    /// What tells these rows from another loader's: their segments' version, or their transaction in PostgreSQL.
    /// None if it was empty without needing any, or expired.
    pub mark: Option<String>,
    pub cause: Cause,
    /// Whether only `ingest --interval` may load over it.
    pub is_held: bool,
    /// The segments of another loader that it took the place of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<SegmentName>,
    pub staged: Staged,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Load,
    Adopt,
    Delete,
    /// The chunk lies behind a drop rule, and its rows are no longer kept.
    Expiry,
    /// It has the rows of this earlier version. Zero is no rows.
    Rollback(u32),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentName {
    pub id: String,
    pub interval: Interval,
}

impl Version {
    pub fn new(number: u32, cause: Cause, staged: Staged) -> Self {
        Self { number, mark: None, cause, is_held: false, replaced: Vec::new(), staged }
    }

    pub fn chunk(&self) -> Interval {
        self.staged.chunk
    }
}

/// What an upsert job remembers beside its chunks. It changes only together with them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feed {
    /// The columns of `key` and `latest_by` with their types, on which everything here depends.
    pub keyed_by: String,
    /// Changes before this time, in epoch milliseconds, are all applied.
    pub watermark: Option<i64>,
    /// The database's time at the last read, and the transactions then open whose start it hid, each with the earliest.
    pub read_at: Option<i64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unseen: BTreeMap<String, i64>,
    /// Whether `locations` describes the chunks as they are. A load in another mode makes it stale.
    pub is_indexed: bool,
    /// Each key's chunk. This and the others name the root of a sorted map on the store, unless it is empty.
    pub locations: Option<String>,
    /// The version at which each deleted key went.
    pub deleted: Option<String>,
    /// The files that are applied.
    pub files: Option<String>,
}
