//! What PostgreSQL's catalog says of a table.

use serde::Deserialize;

use super::Link;
use crate::error::{Error, Result};
use crate::postgres::text;
use crate::schema::quote;

/// A constraint that is always true. It marks the tables that segmill made, and survives a dump and a rename.
pub const OWN_MARK: &str = "segmill_chunks";

#[derive(Deserialize)]
pub struct Described {
    pub release: u32,
    pub schema: String,
    pub name: String,
    pub kind: Kind,
    pub columns: Vec<Declared>,
    pub indexes: Vec<Index>,
    /// Whether it is a view or the like.
    pub is_other_relation: bool,
    pub hides_rows: bool,
    pub referenced_by: Vec<ForeignKey>,
}

#[derive(Deserialize)]
pub struct ForeignKey {
    pub table: String,
    /// Whether a delete here would change that table's rows.
    pub cascades: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Missing,
    /// Made by segmill, with a partition for each chunk.
    Chunked,
    /// Any other, be it partitioned in some way of its own.
    Plain,
}

#[derive(Deserialize)]
pub struct Declared {
    pub name: String,
    /// The type as SQL writes it.
    pub shown: String,
    /// The catalog's name for that type, or for what lies under a domain, and its length or precision if that is not -1.
    pub base: String,
    pub modifier: i32,
    /// Whether a row must be given a value.
    pub is_required: bool,
    pub is_generated: bool,
}

#[derive(Deserialize, PartialEq)]
pub struct Index {
    pub is_unique: bool,
    /// An expression is None.
    pub columns: Vec<Option<String>>,
}

const DESCRIBE: &str = "
    SELECT json_build_object(
        'release', current_setting('server_version_num')::int / 10000,
        'schema', coalesce((SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace), wanted.schema, current_schema()),
        'name', wanted.name,
        'kind', CASE WHEN c.oid IS NULL THEN 'missing'
                     WHEN c.relkind = 'p' AND EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND conname = wanted.mark)
                     THEN 'chunked' ELSE 'plain' END,
        'columns', ARRAY(
            SELECT json_build_object(
                'name', attname, 'shown', format_type(atttypid, atttypmod), 'base', b.typname,
                'modifier', greatest(atttypmod, t.typtypmod), 'is_generated', attgenerated <> '',
                'is_required', attnotnull AND NOT atthasdef AND attidentity = '' AND t.typdefault IS NULL)
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        'indexes', ARRAY(
            SELECT json_build_object('is_unique', indisunique, 'columns', ARRAY(
                SELECT attname FROM unnest(indkey) WITH ORDINALITY AS k (number, place)
                LEFT JOIN pg_attribute ON attrelid = c.oid AND attnum = k.number WHERE place <= indnkeyatts ORDER BY place))
            FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL),
        'is_other_relation', coalesce(c.relkind NOT IN ('r', 'p'), false),
        'hides_rows', coalesce(row_security_active(c.oid), false),
        'referenced_by', ARRAY(
            SELECT json_build_object('table', conrelid::regclass::text, 'cascades', confdeltype NOT IN ('a', 'r'))
            FROM pg_constraint WHERE contype = 'f' AND confrelid IN (FAMILY)))
    FROM wanted LEFT JOIN pg_class c ON c.oid = to_regclass(concat_ws('.', quote_ident(wanted.schema), quote_ident(wanted.name)))";

impl Described {
    pub async fn read(link: &Link, schema: Option<&str>, name: &str) -> Result<Self> {
        let wanted = [schema.map_or("NULL::text".to_owned(), text), text(name), text(OWN_MARK)].join(", ");
        let describe = DESCRIBE.replace("FAMILY", &family("c.oid"));
        let json = link.value(&format!("WITH wanted (schema, name, mark) AS (SELECT {wanted}) {describe}")).await?;
        if json.contains("\"schema\" : null") {
            return Err(Error::usage(format!(
                "{} has no schema on its search path: write `datasource` as SCHEMA.TABLE",
                link.name
            )));
        }
        serde_json::from_str(&json).map_err(Error::bug)
    }

    /// The table or view whose name is this one's with a suffix.
    pub async fn beside(&self, link: &Link, suffix: &str) -> Result<Self> {
        Self::read(link, Some(&self.schema), &format!("{}{suffix}", self.name)).await
    }

    /// A query of the `oid` of each table that shows any of its rows.
    pub fn relatives(&self) -> String {
        let oid = format!("to_regclass({})::oid", text(&self.quoted()));
        format!("({}) UNION SELECT relid::oid FROM pg_partition_ancestors({oid})", family(&oid))
    }

    pub fn quoted(&self) -> String {
        self.with_suffix("")
    }

    pub fn with_suffix(&self, suffix: &str) -> String {
        format!("{}.{}", quote(&self.schema), quote(&format!("{}{suffix}", self.name)))
    }

    pub fn column(&self, name: &str) -> Option<&Declared> {
        self.columns.iter().find(|column| column.name == name)
    }
}

/// A query of a table's `oid`, and those of all that lie under it.
fn family(oid: &str) -> String {
    format!(
        "WITH RECURSIVE f (oid) AS (SELECT {oid} UNION SELECT inhrelid FROM pg_inherits, f WHERE inhparent = f.oid) TABLE f"
    )
}
