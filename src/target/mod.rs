//! Where versions are published: a Druid datasource, or a PostgreSQL table.
//!
//! A run asks both the same questions, which are here. Publishing differs, so for that it takes the one that it has.

mod druid;
mod postgres;
mod survey;

use std::collections::HashMap;

use serde_json::Value;

pub use druid::{Datasource, Doomed, Verdict};
pub use postgres::Table;
pub use survey::Survey;

use crate::druid::Rules;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Destination, Job};
use crate::store::Store;
use crate::version::{Cause, Staged, Version};
use survey::Found;

/// Records that a task which may change these chunks is about to be submitted, and gives its id.
pub trait Journal: AsyncFnMut(Vec<Interval>) -> Result<String> {}

impl<F: AsyncFnMut(Vec<Interval>) -> Result<String>> Journal for F {}

pub enum Target<'a> {
    Druid(Box<Datasource>),
    Table(Table<'a>),
}

/// Runs the same code on the target, whichever it is.
macro_rules! either {
    ($target:expr, $own:ident => $work:expr) => {
        match $target {
            Target::Druid($own) => $work,
            Target::Table($own) => $work,
        }
    };
}

impl<'a> Target<'a> {
    /// Contacts nothing yet.
    pub async fn new(job: &'a Job, store: &Store, run: &str, memory: usize) -> Result<Self> {
        Ok(match &job.destination {
            Destination::Druid(config) => {
                Self::Druid(Box::new(Datasource::new(job, config, store, run, memory).await?))
            }
            Destination::Table(config) => Self::Table(Table::new(job, config, run)),
        })
    }

    pub fn druid(&self) -> Option<&Datasource> {
        if let Self::Druid(druid) = self { Some(druid) } else { None }
    }

    /// Refuses a target that would not keep these chunks exactly, before any row is read. Gives its retention rules.
    pub async fn check(&self, chunks: &[Interval]) -> Result<Rules> {
        match self {
            Self::Druid(druid) => druid.check(chunks).await,
            Self::Table(table) => table.check().await.map(|()| Rules::default()),
        }
    }

    /// The chunks must be in order, here and below.
    pub async fn survey(&self, chunks: &[Interval]) -> Result<Survey> {
        either!(self, own => own.survey(chunks).await)
    }

    /// How what is served differs from each of these versions. For most, it does not.
    pub async fn differences(&self, survey: &Survey, versions: &[&Version]) -> Result<HashMap<Interval, Vec<String>>> {
        let staged: Vec<&Staged> = versions.iter().map(|version| &version.staged).collect();
        let mut all = either!(self, own => own.compare(&staged).await?);
        for version in versions.iter().filter(|version| !survey.descends_from(version)) {
            let differences = all.entry(version.chunk()).or_default();
            let why = match survey.rows(version.chunk()) {
                None => "some segments are not served",
                Some(_) => "something else has loaded it since",
            };
            differences.extend(differences.is_empty().then(|| why.to_owned()));
        }
        Ok(all)
    }

    /// The parts of these intervals, which must be a union, that may have rows.
    pub async fn holding_rows(&self, intervals: &[Interval]) -> Result<Vec<Interval>> {
        either!(self, own => own.holding_rows(intervals).await)
    }

    /// Surveys chunks that are about to be read back, and refuses if the job would lose any of their columns.
    pub async fn before_adoption(&self, job: &Job, chunks: &[Interval]) -> Result<Survey> {
        let before = self.survey(chunks).await?;
        if let Some(chunk) = chunks.iter().find(|&&chunk| before.rows(chunk).is_none()) {
            return Err(Error::unavailable(format!(
                "Druid has segments in {chunk} that it does not serve: run again once they are loaded"
            )));
        }
        match self {
            Self::Druid(druid) => druid.check_adoptable(chunks, job.schema.fields()).await?,
            Self::Table(table) => table.check_adoptable().await?,
        }
        Ok(before)
    }

    /// The rows that were read back as versions, if they have the target's own figures and it did not change meanwhile.
    pub async fn adopted(
        &self,
        before: &Survey,
        staged: Vec<Staged>,
        number: impl Fn(Interval) -> u32,
    ) -> Result<Vec<Version>> {
        let differences = either!(self, own => own.compare(&Vec::from_iter(&staged)).await?);
        let after = self.survey(&Vec::from_iter(staged.iter().map(|staged| staged.chunk))).await?;
        let adopt = |staged: Staged| {
            let (chunk, found) = (staged.chunk, after.chunks.get(&staged.chunk));
            if found != before.chunks.get(&chunk) {
                return Err(Error::unavailable(format!(
                    "{chunk} changed during the read: stop other loaders, then run again"
                )));
            }
            if let Some(difference) = differences[&chunk].first() {
                return Err(Error::data(format!("the rows read from {chunk} are incomplete: {difference}"))
                    .note("Run again. If it repeats, it holds values that no type pins, such as NaN."));
            }
            let mark = found.and_then(|found| found.newest_mark.clone());
            Ok(Version { mark, ..Version::new(number(chunk), Cause::Adopt, staged) })
        };
        staged.into_iter().map(adopt).collect()
    }

    /// What publishing this version would send.
    pub async fn preview(&self, version: &Staged) -> Result<Value> {
        match self {
            Self::Druid(druid) => Ok(druid.preview(version)),
            Self::Table(table) => table.preview(version.chunk).await,
        }
    }

    /// Removes whatever this run prepared and certainly did not publish.
    pub async fn tidy(&self) {
        either!(self, own => own.tidy().await)
    }
}
