//! PostgreSQL: binary COPY, on parallel read-only connections that share one snapshot.

mod describe;
mod plan;
mod session;
mod wire;

use futures::TryStreamExt;

use super::filter::earliest_reading;
use super::{Batch, Connection, Opened, Request, Sink};
use crate::error::{Error, Result};
use crate::job::{Server, Sql};
use crate::postgres::failure;
use crate::threads;
use crate::transform::Pinner;
pub use describe::{describe, tables_read};
pub use plan::literal;
pub use session::Session;
use wire::{Rows, Wire};

const SNAPSHOT_TRIES: u32 = 3;

struct Reader {
    session: Session,
    wires: Vec<Wire>,
    any_time: Option<i64>,
}

pub fn open(database: &Server, source: &Sql, request: &Request) -> Result<Opened> {
    connect(database, source, request).map_err(|error| error.context(format!("database `{}`", database.name)))
}

fn connect(database: &Server, source: &Sql, request: &Request) -> Result<Opened> {
    let cap = if request.hooks.prepares() { 1 } else { database.connections.map_or_else(threads::count, usize::from) };
    // Planning waits for a table's writer, so it may end on a snapshot from before that writer's TRUNCATE.
    let mut tries = 1..SNAPSHOT_TRIES;
    let (first, plan, mut settled, server_offset) = loop {
        let (first, settled, server_offset) = Session::begin(database, request.schema.zone, &request.hooks)?;
        let plan = first.run(plan::plan(&first.client, source, request, cap))?;
        match first.run(first.check_tables()) {
            Err(_) if tries.next().is_some() => {}
            checked => break checked.map(|()| (first, plan, settled, server_offset))?,
        }
    };

    if !plan.has_instants {
        settled.until = earliest_reading(settled.until, request.schema.zone, server_offset);
    }
    let tables = if request.hooks.prepares() { first.run(first.tables_used())? } else { Vec::new() };
    let mut sessions = vec![first];
    let wanted = cap.min(plan.statements.len());
    if wanted > 1 {
        let snapshot = sessions[0].export_snapshot()?;
        // Fewer readers are slower but no less right, so a server with no room for more is no failure.
        sessions.extend((1..wanted).map_while(|_| Session::join(database, request.schema.zone, &snapshot).ok()));
    }
    if plan.is_wide {
        sessions.iter().try_for_each(|session| session.batch("SET LOCAL jit = off"))?;
    }
    let reader = |session| {
        Box::new(Reader { session, wires: plan.wires.clone(), any_time: plan.any_time }) as Box<dyn Connection>
    };
    Ok(Opened {
        settled,
        tables,
        connections: sessions.into_iter().map(reader).collect(),
        statements: plan.statements,
        is_shared_out: plan.is_shared_out,
    })
}

impl Connection for Reader {
    fn read(&mut self, sql: &str, pinner: &mut Pinner, sink: Sink) -> Result<()> {
        let Self { session, wires, any_time } = self;
        let mut messages = std::pin::pin!(session.run(session.client.copy_out(sql)).map_err(failure)?);
        let mut rows = Rows::new(wires, *any_time);
        // The sink may block, so it is called outside the session's runtime.
        let mut has_ended = false;
        while !has_ended {
            session.run(async {
                while !rows.is_full() {
                    let Some(message) = messages.try_next().await.map_err(failure)? else {
                        has_ended = true;
                        let cut = || Error::unavailable("PostgreSQL ended the COPY before its last row");
                        return if rows.saw_trailer() { session.check_tables().await } else { Err(cut()) };
                    };
                    rows.push(&message)?;
                }
                Ok(())
            })?;
            rows.pin(pinner)?;
            sink(Batch::take(pinner)?)?;
        }
        Ok(())
    }
}
