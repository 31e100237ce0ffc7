//! Which of a source's rows are an upsert's changes, and remembering that they were read.

use super::Run;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Files, Layout, Origin as Source};
use crate::merge::{Merge, Origin};
use crate::source::{Reading, Scope, SourceFile, list_files};
use crate::version::Feed;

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
        let (reading, noticed) = self.open_changes(feed)?;
        if let Source::Sql(sql) = &self.job.source.origin {
            let settled = reading.settled_until().filter(|_| sql.changed_at.is_some());
            feed.watermark =
                settled.map(|settled| settled.saturating_sub(sql.overlap.as_millis() as i64).max(Interval::ALL.start));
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

    /// It blocks.
    pub(super) fn open_changes(&self, feed: &Feed) -> Result<(Reading, Noticed)> {
        let mut noticed = Noticed::default();
        let scope = match &self.job.source.origin {
            Source::Sql(sql) if sql.changed_at.is_none() => Scope::All,
            Source::Sql(_) => Scope::Since(feed.watermark.unwrap_or(Interval::ALL.start)),
            Source::Files(files) => {
                noticed = self.notice(files, feed)?;
                Scope::Files(&noticed.unapplied)
            }
        };
        Ok((Reading::open(self.job, scope)?, noticed))
    }

    fn notice(&self, files: &Files, feed: &Feed) -> Result<Noticed> {
        const NEW_BASELINE: &str =
            "Changes cannot bridge that. Load the folder into a new datasource, and switch to it.";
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
