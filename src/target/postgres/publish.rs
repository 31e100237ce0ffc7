//! One transaction makes all of a run's chunks visible, once each is verified.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio_postgres::error::{Severity, SqlState};

use super::catalog::Kind;
use super::columns::Layout;
use super::figures::mark_of;
use super::{Link, Table};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::target::Journal;
use crate::transform::Sink;
use crate::version::Staged;

/// New readers queue behind a swap that waits for an old one, so each try gives up soon. It is under PostgreSQL's
/// `deadlock_timeout` too, so that no reader is made the victim of one.
const LONGEST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Gives a version's rows to a sink, as the job's fields. It blocks.
pub type Read<'a> = &'a dyn Fn(&Staged, Sink) -> Result<()>;

impl Table<'_> {
    /// Gives the mark of each chunk that has rows. After an error the table is as it was, unless it [`Self::may_have_committed`].
    pub async fn publish(
        &self,
        versions: &[&Staged],
        read: Read<'_>,
        mut journal: impl Journal,
    ) -> Result<HashMap<Interval, String>> {
        self.may_have_committed.store(false, Ordering::Relaxed);
        let (link, table) = self.open().await?;
        let layout = self.layout(&table)?;
        let chunks: Vec<Interval> = versions.iter().map(|staged| staged.chunk).sorted().collect();
        let filled: Vec<&Staged> = versions.iter().copied().filter(|staged| staged.rows() > 0).collect();
        filled.iter().try_for_each(|staged| self.refuse_other_form(staged))?;

        let (mut marks, mut places) = (HashMap::new(), Vec::new());
        if table.kind == Kind::Plain {
            let name = table.quoted();
            self.begin(&link, &table).await?;
            // An index cannot be built while another run, which waits for its turn, has written rows.
            if !self.alterations(&table, &layout).is_empty() {
                self.take_turn(&link, &table).await?;
            }
            link.ask(&format!("DELETE FROM {name} WHERE {}", layout.within(&chunks))).await?;
            layout.copy(&link, &name, "", |sink| filled.iter().try_for_each(|staged| read(staged, sink))).await?;
            // What is deferred may fail, or change rows, so it goes before the verification.
            link.run("SET CONSTRAINTS ALL IMMEDIATE").await?;
            let mark = self.verify(&link, &layout, &name, versions).await?;
            marks.extend(filled.iter().map(|staged| (staged.chunk, mark.clone())));
            places.push((name, chunks.clone()));
        } else {
            for staged in filled {
                marks.insert(staged.chunk, self.build_shadow(&link, &table, &layout, staged, read).await?);
                places.push((self.shadow(&table, staged.chunk), vec![staged.chunk]));
            }
            self.begin(&link, &table).await?;
        }

        let table = self.take_turn(&link, &table).await?;
        let layout = self.layout(&table)?;
        let (mapping, swap_mapping) = self.extend_mapping(&link, &table).await?.unzip();
        for (rows, chunks) in places {
            if let Some((chunk, why)) = self.unmapped(&link, &table, &rows, &chunks, mapping.as_ref()).await?.pop() {
                return Err(Error::data(format!("{chunk} failed verification: {why}")).note("Load it from the source."));
            }
        }
        let mut statements = self.alterations(&table, &layout);
        statements.extend(self.view(&link, &table).await?);
        if table.kind != Kind::Plain {
            statements.extend(self.swap(&link, &table, &layout, versions).await?);
        }
        statements.extend(swap_mapping.into_iter().flatten());
        journal(chunks).await?;
        self.commit(&link, &statements).await.map(|()| marks)
    }

    pub fn may_have_committed(&self) -> bool {
        self.may_have_committed.load(Ordering::Relaxed)
    }

    /// Such a version's values would be read as null.
    fn refuse_other_form(&self, staged: &Staged) -> Result<()> {
        let is_kept = |name: &String, kind| {
            self.job.schema.fields().iter().any(|own| own.loaded && (&own.name, own.kind) == (name, kind))
        };
        match staged.fields.iter().find(|field| field.loaded && !is_kept(&field.name, field.kind)) {
            Some(field) => Err(Error::usage(format!(
                "that version of {} has `{}`, which the job has since dropped or changed",
                staged.chunk, field.name
            ))
            .note("Load the chunk from the source, or use the job as it was then.")),
            None => Ok(()),
        }
    }

    /// Compares what this transaction wrote with what was staged, and gives the mark of those rows.
    pub(super) async fn verify(
        &self,
        link: &Link,
        layout: &Layout<'_>,
        table: &str,
        versions: &[&Staged],
    ) -> Result<String> {
        let differences = layout.differences(link, table, versions).await?;
        match differences.into_iter().filter(|(_, differences)| !differences.is_empty()).min() {
            Some((chunk, differences)) => {
                Err(Error::data(format!("{chunk} failed verification: {}", differences.join("; ")))
                    .note("Look for a trigger that changes rows, or another writer."))
            }
            None => link.value(&format!("SELECT {}", mark_of("pg_current_xact_id()::xid"))).await,
        }
    }

    /// The statements and the commit go as one message, so a client that stalls cannot keep readers waiting.
    async fn commit(&self, link: &Link, statements: &[String]) -> Result<()> {
        let batch =
            format!("SET LOCAL lock_timeout = {}; {}; COMMIT", LONGEST_WAIT.as_millis(), statements.join(";\n"));
        let (started, mut pause) = (Instant::now(), LONGEST_WAIT);
        link.run("SAVEPOINT swap").await?;
        loop {
            let Err(error) = link.client.batch_execute(&batch).await else { return Ok(()) };
            // A fatal error, such as a shutdown, may come after the commit.
            let is_refusal = error.as_db_error().is_some_and(|reply| reply.parsed_severity() == Some(Severity::Error));
            self.may_have_committed.store(!is_refusal, Ordering::Relaxed);
            if error.code() == Some(&SqlState::DUPLICATE_TABLE) {
                return Err(link.failure(error).note("A partition needs that name. Rename the table that has it."));
            }
            if ![Some(&SqlState::LOCK_NOT_AVAILABLE), Some(&SqlState::T_R_DEADLOCK_DETECTED)].contains(&error.code()) {
                return Err(link.failure(error));
            }
            if started.elapsed() >= self.config.lock_timeout {
                return Err(Error::unavailable(format!(
                    "other sessions kept the table locked for {:?}",
                    self.config.lock_timeout
                ))
                .note("End the long query or open transaction, or raise `lock_timeout`, then run again."));
            }
            link.run("ROLLBACK TO SAVEPOINT swap").await?;
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
