//! Which of a source's rows are an upsert's changes, and remembering that they were read.

use std::time::Duration;

use super::Run;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Layout, Origin as Source};
use crate::merge::{Merge, Origin};
use crate::source::{Scope, Settled, SourceFile, list_files};
use crate::transform::Flow;
use crate::version::Feed;

const DEFAULT_OVERLAP: Duration = Duration::from_mins(5);

/// Files whose entry in the feed is missing or out of date.
#[derive(Default)]
pub struct Noticed {
    all: Vec<SourceFile>,
    /// Those of them whose content is new.
    unapplied: Vec<SourceFile>,
}

impl Run<'_> {
    /// Reads the changes into the merge, and moves the feed past them. It blocks.
    pub(super) fn read_changes(&self, merge: &Merge, feed: &mut Feed) -> Result<()> {
        let Some(source) = self.job.sources.first() else {
            let rows = Flow::new(1, |drain| drain(&mut |sink| self.supplied.iter().cloned().try_for_each(&mut *sink)));
            return merge.take(rows, Origin::Change);
        };
        let noticed = self.notice(feed)?;
        let reading = self.open(self.scope_of_changes(feed, &noticed))?;
        match source.sql().filter(|sql| sql.changed_at.is_some()).zip(reading.settled()) {
            Some((sql, settled)) => advance(feed, settled, sql.overlap.unwrap_or(DEFAULT_OVERLAP)),
            None => feed.watermark = None,
        }
        self.read_into(merge, reading, Origin::Change, None)?;

        let mut applied = self.map(&feed.files)?;
        for file in noticed.all {
            let entry = [&file.content_hash()?.to_le_bytes(), file.object.stamp.as_bytes()].concat();
            applied.set(file.object.key.as_bytes(), Some(&entry))?;
        }
        feed.files = applied.finish()?;
        Ok(())
    }

    pub(super) fn scope_of_changes<'n>(&self, feed: &Feed, noticed: &'n Noticed) -> Scope<'n> {
        match &self.job.sources[0].origin {
            Source::Sql(sql) if sql.changed_at.is_none() => Scope::All,
            Source::Sql(_) => Scope::Since(feed.watermark.unwrap_or(Interval::ALL.start)),
            Source::Files(_) => Scope::Files(&noticed.unapplied),
        }
    }

    /// It blocks.
    pub(super) fn notice(&self, feed: &Feed) -> Result<Noticed> {
        const NEW_BASELINE: &str =
            "Changes cannot bridge that. Load the folder into a new datasource, and switch to it.";
        let Source::Files(files) = &self.job.sources[0].origin else { return Ok(Noticed::default()) };
        let listed = list_files(files)?;
        if listed.is_empty() {
            self.warn(&format!("no file matches `{}`", files.written));
        }
        let (mut applied, mut noticed) = (self.map(&feed.files)?, Noticed::default());
        let mut has_applied = false;
        for file in listed {
            let entry = applied.get(file.object.key.as_bytes())?;
            has_applied |= entry.is_some();
            match entry.and_then(|entry| entry.split_first_chunk()) {
                Some((_, stamp)) if stamp == file.object.stamp.as_bytes() => continue,
                // It was only copied or touched.
                Some((hash, _)) if u128::from_le_bytes(*hash) == file.content_hash()? => {}
                Some(_) if files.layout.is_full_load(&file.object.key) => {
                    let rewritten =
                        format!("the full-load file {} was rewritten, so the table was reloaded", file.address());
                    return Err(Error::data(rewritten).note(NEW_BASELINE));
                }
                _ => noticed.unapplied.push(file.clone()),
            }
            noticed.all.push(file);
        }
        // Old files may expire one by one, but DMS removes them all at once.
        if files.layout == Layout::Dms && feed.files.is_some() && !has_applied {
            let emptied =
                format!("`{}` has lost every applied file, as it does when the table is truncated", files.written);
            return Err(Error::data(emptied).note(NEW_BASELINE));
        }
        Ok(noticed)
    }
}

/// A transaction whose start cannot be seen began after the last read that did not find it open.
fn advance(feed: &mut Feed, Settled { until, unseen }: &Settled, overlap: Duration) {
    let began = |id: &String| (id.clone(), feed.unseen.get(id).copied().or(feed.read_at).unwrap_or(*until));
    (feed.unseen, feed.read_at) = (unseen.iter().map(began).collect(), Some(*until));
    let settled = feed.unseen.values().copied().fold(*until, i64::min);
    feed.watermark = Some(settled.saturating_sub(overlap.as_millis() as i64).max(Interval::ALL.start));
}
