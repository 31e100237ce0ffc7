//! Which changes to a job the loaded chunks can live with.

use itertools::Itertools;

use super::Run;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::Mode;
use crate::ledger::{Entry, Ledger, Outline, OutlinedColumn};
use crate::schema::{Column, Type};
use crate::superset::Superset;

const SPANS_SHOWN: usize = 5;

impl Run<'_> {
    /// Gives what to record if the load goes ahead. An added column is null in older chunks, and so is no trouble.
    pub(super) async fn guard_schema(&self, ledger: &Ledger) -> Result<Vec<Entry>> {
        self.refuse_other_calendar(ledger)?;
        let mut new = self.outline();
        let loaded =
            Interval::union(ledger.chunks().filter(|(_, chunk)| chunk.may_have_rows()).map(|(chunk, _)| chunk));
        if let Some(old) = ledger.outline().filter(|_| !loaded.is_empty()) {
            // A load may do without the key, but the datasource does not forget it.
            if new.key.is_empty() {
                new.key.clone_from(&old.key);
            }
            // An upsert's feed has a stricter check of its own.
            if !old.key.is_empty() && old.key != new.key && self.job.mode != Mode::Upsert {
                return Err(Error::usage(format!(
                    "the datasource was built with key {:?}, and the job now has {:?}",
                    old.key, new.key
                ))
                .note("Change the job back, or load it into a new datasource and switch to that."));
            }
            let changes: Vec<(&OutlinedColumn, String)> =
                old.columns.iter().filter_map(|old| Some((old, loss(old, &new)?))).collect();
            if !changes.is_empty() && !self.options.allow_schema_change {
                return Err(self.refusal(&changes, &loaded).await);
            }
        }
        Ok((ledger.outline() != Some(&new)).then_some(Entry::Outline(new)).into_iter().collect())
    }

    async fn refusal(&self, changes: &[(&OutlinedColumn, String)], loaded: &[Interval]) -> Error {
        let mut error =
            Error::usage(changes.iter().map(|(column, how)| format!("column `{}` {how}", column.name)).join("; "));
        if let Some(config) = &self.job.superset {
            let fields: Vec<String> = changes.iter().filter_map(|(column, _)| column.field.clone()).collect();
            error = error.note(match async { Superset::log_in(config).await?.charts_using(self.job, &fields).await }.await {
                Ok(charts) if charts.is_empty() => "No Superset chart uses that.".to_owned(),
                Ok(charts) => format!("These Superset charts use that, and one that filters on a lost column shows unfiltered numbers: {}.", charts.join(", ")),
                Err(cause) => format!("Superset could not say which charts use that: {cause}"),
            });
        }
        let more = loaded.len().checked_sub(SPANS_SHOWN + 1).map(|more| format!("{} more", more + 1));
        let spans = loaded.iter().take(SPANS_SHOWN).map(|span| span.brief()).chain(more).join(", ");
        error
            .note(format!("These chunks keep the old form until they are reloaded with `ingest --interval`: {spans}."))
            .note("To go ahead, pass --allow-schema-change.")
    }

    fn outline(&self) -> Outline {
        let (job, schema) = (self.job, &self.job.schema);
        let column = |(position, column): (usize, &Column)| OutlinedColumn {
            name: column.name.clone(),
            pinned: match column.pinned {
                Type::Decimal { scale, .. } if job.table().is_some() => format!("decimal of scale {scale}"),
                Type::Decimal { scale, form, .. } => format!("decimal of scale {scale} as {form:?}").to_lowercase(),
                other => other.to_string(),
            },
            field: column.load.then(|| match job.table() {
                Some(_) => column.name.clone(),
                None => schema.fields()[schema.fields_of(position).start].name.clone(),
            }),
        };
        Outline {
            key: job.key.iter().map(|&column| job.pinned.columns[column].name.clone()).sorted().collect(),
            columns: schema.columns.iter().enumerate().map(column).collect(),
        }
    }
}

/// How the new outline loses or changes an old column, if it does.
fn loss(old: &OutlinedColumn, new: &Outline) -> Option<String> {
    match new.columns.iter().find(|column| column.name == old.name) {
        None => Some("is dropped".to_owned()),
        Some(new) if new.pinned != old.pinned => Some(format!("was a {} and is now a {}", old.pinned, new.pinned)),
        Some(new) if old.field.is_some() && new.field != old.field => Some("is no longer loaded as it was".to_owned()),
        Some(_) => None,
    }
}
