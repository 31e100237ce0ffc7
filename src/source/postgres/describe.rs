//! The types and key that PostgreSQL declares.

use tokio_postgres::Column;
use tokio_postgres::types::Type as Declared;

use super::plan::literal;
use super::session::Session;
use super::wire::Wire;
use crate::error::Result;
use crate::job::{Relation, Server};
use crate::postgres::{failure, resolve_table};
use crate::schema::{DecimalForm, Type};
use crate::source::{Described, sql};

pub fn describe(database: &Server, relation: &Relation) -> Result<Vec<Described>> {
    let session = Session::connect(database, chrono_tz::UTC)?;
    session.run(async {
        let client = &session.client;
        let (from, key) = match relation {
            Relation::Query(query) => (sql::subquery(&sql::unbounded(query, literal)), Vec::new()),
            Relation::Table(name) => {
                let table = resolve_table(client, name).await?;
                let key = "SELECT a.attname::text FROM pg_constraint k JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
                           WHERE k.conrelid = to_regclass($1) AND k.contype = 'p'";
                let key = client.query(key, &[&table]).await.map_err(failure)?;
                (table, key.iter().map(|row| row.get::<_, String>(0)).collect())
            }
        };
        let statement = client.prepare(&format!("SELECT * FROM {from}")).await.map_err(failure)?;
        let describe = |column: &Column| Described {
            name: column.name().to_owned(),
            declared: declared_type(column),
            is_key: key.iter().any(|name| name == column.name()),
        };
        Ok(statement.columns().iter().map(describe).collect())
    })
}

/// The identity of each table that the relation reads, be it through a view. One that needs its `before` hook has
/// none until it is opened.
pub fn tables_read(database: &Server, relation: &Relation) -> Result<Vec<String>> {
    let session = Session::connect(database, chrono_tz::UTC)
        .map_err(|error| error.context(format!("database `{}`", database.name)))?;
    let locked = session.run(async {
        let from = match relation {
            Relation::Query(query) => sql::subquery(&sql::unbounded(query, literal)),
            Relation::Table(name) => resolve_table(&session.client, name).await?,
        };
        // Parsing locks the tables that a statement names, and none of their partitions.
        session.client.batch_execute("BEGIN READ ONLY").await.map_err(failure)?;
        session.client.prepare(&format!("SELECT FROM {from}")).await.map_err(failure)?;
        session.tables_used().await
    });
    locked.or_else(|error| if error.is_passing() { Err(error) } else { Ok(Vec::new()) })
}

fn declared_type(column: &Column) -> Option<Type> {
    Some(match Wire::of(column.type_()).0 {
        Wire::Bool => Type::Boolean,
        Wire::Int2 | Wire::Int4 | Wire::Int8 => Type::Long,
        Wire::Float4 | Wire::Float8 => Type::Double,
        Wire::Numeric => {
            let size =
                u32::try_from(column.type_modifier() - 4).ok().filter(|_| *column.type_() == Declared::NUMERIC)?;
            let (precision, scale) = (size >> 16, size & 0xffff);
            (precision <= 38 && scale <= precision).then_some(Type::Decimal {
                precision,
                scale,
                form: DecimalForm::Long,
            })?
        }
        Wire::Text | Wire::Bytes => Type::String,
        Wire::Date => Type::Date,
        Wire::Timestamp | Wire::TimestampTz => Type::Timestamp,
    })
}
