//! Tries everything that a load needs, and changes no data.

use std::io::Write;

use tokio::task::block_in_place;

use super::{Options, Run};
use crate::error::{Error, Result};
use crate::job::{Database, Engine, Job};
use crate::source::{self, Scope};
use crate::store::PIECE_BYTES;
use crate::superset::Superset;
use crate::target::Target;

const SAMPLE_ROWS: usize = 10_000;

pub struct Check {
    pub name: &'static str,
    /// What was found, or else what is wrong and how to fix it.
    pub outcome: Result<String>,
}

pub async fn check(job: &Job, options: Options) -> Result<Vec<Check>> {
    let plain = Job { engine: Engine::Indexer, ..job.clone() };
    let run = Run::new(&plain, &[], options, &|_| {}).await?;
    let source = block_in_place(|| source::plan(job, Scope::All));
    let mut checks = vec![Check { name: "source", outcome: source.map(|_| "it has every pinned column".to_owned()) }];
    if checks[0].outcome.is_ok() {
        checks.push(Check { name: "types", outcome: block_in_place(|| check_types(job)) });
    }
    checks.push(Check { name: "store", outcome: run.check_store().await });
    checks.push(Check { name: "schema", outcome: run.check_schema().await });
    checks.push(match &run.target {
        Target::Druid(_) => Check { name: "druid", outcome: run.check_druid().await },
        Target::Table(table) => {
            Check { name: "target", outcome: run.refuse_own_source().await.and(table.rehearse().await) }
        }
    });
    if job.engine == Engine::Direct {
        let direct = async { Run::new(job, &[], options, &|_| {}).await?.target.check(&[]).await };
        checks.push(Check {
            name: "direct",
            outcome: direct.await.map(|_| "it may publish segments, and write deep storage".to_owned()),
        });
    }
    if let Some(config) = &job.superset {
        let outcome =
            Superset::log_in(config).await.map(|_| format!("logged in, and found the database `{}`", config.database));
        checks.push(Check { name: "superset", outcome });
    }
    Ok(checks)
}

fn check_types(job: &Job) -> Result<String> {
    let mut rows = 0;
    for source in job.sources.iter().filter(|source| source.sql().is_none_or(|sql| sql.hooks.before.is_empty())) {
        rows += source::sample(job, source, SAMPLE_ROWS)?.iter().map(|frame| frame.height()).sum::<usize>();
    }
    Ok(if rows == 0 {
        "no row could be tried: there is none, or it needs a `before` hook".to_owned()
    } else {
        format!("the first {rows} rows fit")
    })
}

impl Run<'_> {
    pub(super) async fn refuse_own_source(&self) -> Result<()> {
        let Target::Table(table) = &self.target else { return Ok(()) };
        let mut read = Vec::new();
        for sql in self.job.sources.iter().filter_map(|source| source.sql()) {
            if let Database::Postgres(server) = &sql.database {
                read.extend(block_in_place(|| source::tables_read(server, &sql.relation))?);
            }
        }
        table.refuse_among(&read).await
    }

    async fn check_store(&self) -> Result<String> {
        let key = |name: &str| format!("{}/data/check/{}/{name}", self.job.home(), self.id);
        let tried = async {
            self.store.create(&key("condition"), "check".into()).await?;
            self.store.check_conditions(&key("condition"), "check".into()).await?;
            block_in_place(|| {
                let mut upload = self.uploads.begin(&key("parts"));
                upload
                    .write_all(&vec![0; PIECE_BYTES + 1])
                    .map_err(|error| upload.explain(Error::unavailable(error)))?;
                upload.finish()
            })?;
            self.uploads.flush().await
        };
        let tried = tried.await;
        tried.and(self.store.delete(&[key("condition"), key("parts")]).await)?;
        Ok(format!("{} takes a multipart upload, and honours conditions", self.store.address("")))
    }

    async fn check_schema(&self) -> Result<String> {
        self.guard_schema(&self.open_ledger().await?).await.map(|_| "the job agrees with what is loaded".to_owned())
    }

    async fn check_druid(&self) -> Result<String> {
        let due = self
            .job
            .calendar
            .chunk_at(self.began.timestamp_millis())
            .ok_or_else(|| Error::usage("--now is out of range"))?;
        // Listing segments needs WRITE on the datasource, and querying them READ.
        tokio::try_join!(
            self.target.check(std::slice::from_ref(&due)),
            self.target.survey(std::slice::from_ref(&due))
        )?;
        Ok("this user may read and write the datasource, nulls are exact, and the rules keep today's chunks".to_owned())
    }
}
