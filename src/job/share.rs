//! One machine's share of a job's rows.

use super::{Job, Mode};
use crate::error::{Error, Result};
use crate::schema::Type;

const MAX_SHARDS: u32 = 1000;

/// The rows whose value in one column hashes to this share.
#[derive(Debug, Clone, Copy)]
pub struct Share {
    /// Counts from zero.
    pub number: u32,
    pub count: u32,
    /// Among the pinned columns.
    pub column: usize,
}

impl Job {
    /// The job that reads shard `number` of `count`, counting from one. Rows of one key or group are in one shard.
    pub fn shard(self, number: u32, count: u32) -> Result<Self> {
        let refuse = |why: &str| {
            Err(Error::usage(format!("this job cannot be staged in shards: {why}")).note("Load it with `ingest`."))
        };
        if !(1..=count).contains(&number) || count > MAX_SHARDS {
            return Err(Error::usage(format!("--shard K/N counts K from 1 to N, and N is at most {MAX_SHARDS}")));
        }
        if self.mode != Mode::Replace || self.cluster.is_some() {
            return refuse("an upsert, a snapshot and [cluster] each depend on the whole datasource");
        }
        if count > 1 && self.transform.is_some() {
            return refuse("its transform may need rows of other shards");
        }
        let splits = |column: &usize| {
            (self.key.is_empty() || self.key.contains(column))
                && self.group.as_ref().is_none_or(|group| group.by.contains(column))
        };
        let named = self.sources[0].sql().and_then(|sql| self.pinned.position(sql.split_by.as_ref()?).ok());
        // A database can hash longs and strings itself, and an id tends to be the first long.
        let rank = |&column: &usize| {
            (Some(column) != named, [Type::Long, Type::String].map(|best| self.pinned.columns[column].pinned != best))
        };
        match (0..self.pinned.columns.len()).filter(splits).min_by_key(rank).or((count == 1).then_some(0)) {
            Some(column) => Ok(Self { share: Some(Share { number: number - 1, count, column }), ..self }),
            None => refuse("no column is in [group]'s `by`, and in `key` if there is one, so a group would be cut"),
        }
    }
}
