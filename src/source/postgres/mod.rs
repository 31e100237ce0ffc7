//! PostgreSQL: binary COPY, on parallel read-only connections that share one snapshot.

mod plan;
mod session;
mod tls;
mod wire;

use futures::TryStreamExt;

use super::{Connection, Reading, Sink};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Postgres};
use crate::transform::Pinner;
use session::{Session, failure};
use wire::{Rows, Wire};

/// Each reader keeps a core busy at both ends, and the database has other work.
const DEFAULT_MAX_CONNECTIONS: usize = 4;

struct Reader {
    session: Session,
    wires: Vec<Wire>,
}

pub fn open(database: &Postgres, job: &Job, chunks: &[Interval]) -> Result<Reading> {
    connect(database, job, chunks).map_err(|error| error.context(format!("database `{}`", database.name)))
}

fn connect(database: &Postgres, job: &Job, chunks: &[Interval]) -> Result<Reading> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cap = database.connections.map_or(cores.min(DEFAULT_MAX_CONNECTIONS), usize::from);
    let first = Session::begin(database, job.schema.zone, None)?;
    let plan = first.run(plan::plan(&first.client, job, chunks, cap))?;

    let mut sessions = vec![first];
    let wanted = cap.min(plan.statements.len());
    if wanted > 1 {
        let snapshot = sessions[0].export_snapshot()?;
        // Fewer readers are slower but no less right, so a server with no room for more is no failure.
        sessions.extend((1..wanted).map_while(|_| Session::begin(database, job.schema.zone, Some(&snapshot)).ok()));
    }
    let reader = |session| Box::new(Reader { session, wires: plan.wires.clone() }) as Box<dyn Connection>;
    Ok(Reading { connections: sessions.into_iter().map(reader).collect(), statements: plan.statements })
}

impl Connection for Reader {
    fn read(&mut self, sql: &str, pinner: &mut Pinner, sink: Sink) -> Result<()> {
        self.session.run(async {
            let mut messages = std::pin::pin!(self.session.client.copy_out(sql).await.map_err(failure)?);
            let mut rows = Rows::new(&self.wires);
            while let Some(message) = messages.try_next().await.map_err(failure)? {
                rows.push(&message)?;
                if rows.is_full() {
                    rows.pin(pinner)?;
                    sink(pinner.take_frame()?)?;
                }
            }
            if !rows.saw_trailer() {
                return Err(Error::unavailable("PostgreSQL ended the COPY before its last row"));
            }
            rows.pin(pinner)?;
            sink(pinner.take_frame()?)
        })
    }
}
