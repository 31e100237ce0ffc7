//! A table that segmill makes has a partition for each chunk. A version is built aside, and takes a partition's place.

use chrono::DateTime;
use itertools::Itertools;

use super::catalog::{Described, Index, Kind, OWN_MARK};
use super::columns::Layout;
use super::leftovers::{shadow_comment, tag};
use super::publish::Read;
use super::{Link, Table};
use crate::error::Result;
use crate::interval::Interval;
use crate::postgres::text;
use crate::schema::quote;
use crate::version::Staged;

/// What gives a shadow each of the table's indexes and keys, so that attaching it need build and check nothing.
const FOLLOW_INDEXES: &str = "
    SELECT format('ALTER TABLE %s ADD %s', shadow, pg_get_constraintdef(oid))
    FROM pg_constraint, names WHERE conrelid = parent AND contype IN ('p', 'u', 'x', 'f') AND conparentid = 0
    UNION ALL
    SELECT format('CREATE %sINDEX ON %s %s', kind, shadow, substr(pg_get_indexdef(indexrelid), length(head) + 1))
    FROM names JOIN pg_index ON indrelid = parent JOIN pg_class i ON i.oid = indexrelid
    JOIN pg_class t ON t.oid = parent JOIN pg_namespace n ON n.oid = t.relnamespace,
    concat(CASE WHEN indisunique THEN 'UNIQUE ' END) AS kind,
    format('CREATE %sINDEX %I ON ONLY %I.%I', kind, i.relname, nspname, t.relname) AS head
    WHERE NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = parent AND conindid = indexrelid)";

/// What leaves a shadow to the table's owner alone. Default privileges would otherwise be a way round the table's own.
pub const FOLLOW_ACCESS: &str = "
    SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', shadow, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM names JOIN pg_class s ON s.oid = shadow::regclass, aclexplode(s.relacl) WHERE grantee <> s.relowner
    UNION ALL
    SELECT format('ALTER TABLE %s OWNER TO %s', shadow, relowner::regrole)
    FROM names JOIN pg_class ON oid = parent WHERE pg_get_userbyid(relowner) <> current_user";

/// The statements that one of those queries gives.
pub async fn follow(link: &Link, table: &Described, shadow: &str, query: &str) -> Result<Vec<String>> {
    let names = format!("SELECT to_regclass({}), {}::text", text(&table.quoted()), text(shadow));
    Ok(link.ask(&format!("WITH names (parent, shadow) AS ({names}) {query}")).await?.concat())
}

impl Table<'_> {
    /// Loads, indexes, analyses and verifies a version in a table of its own. Gives its mark.
    pub(super) async fn build_shadow(
        &self,
        link: &Link,
        table: &Described,
        layout: &Layout<'_>,
        staged: &Staged,
        read: Read<'_>,
    ) -> Result<String> {
        let (shadow, parent) = (self.shadow(table, staged.chunk), table.quoted());
        let like = match table.kind {
            Kind::Missing => format!("CONSTRAINT {OWN_MARK} CHECK (true)"),
            _ => format!("LIKE {parent} INCLUDING ALL EXCLUDING INDEXES EXCLUDING IDENTITY EXCLUDING STATISTICS"),
        };
        // With its bounds as a constraint, attaching it needs no scan.
        let bounds =
            format!("CONSTRAINT {} CHECK ({})", quote(&bounds_name(staged.chunk)), layout.within(&[staged.chunk]));
        let parts = [like].into_iter().chain(layout.definitions()).chain([bounds]).join(", ");
        let comment = text(&format!("{}{}", shadow_comment(table), tag(&self.run)));
        // These read the table's definition, so they have a short transaction of their own.
        self.begin(link, table).await?;
        link.run(&format!(
            "DROP TABLE IF EXISTS {shadow}; CREATE TABLE {shadow} ({parts}); COMMENT ON TABLE {shadow} IS {comment}"
        ))
        .await?;
        link.run(&follow(link, table, &shadow, FOLLOW_ACCESS).await?.join("; ")).await?;
        let mut indexes =
            if table.kind == Kind::Missing { Vec::new() } else { follow(link, table, &shadow, FOLLOW_INDEXES).await? };
        link.run("COMMIT").await?;
        indexes.extend(
            self.missing_indexes(table)
                .iter()
                .chain(&self.partition_key(table))
                .map(|index| create_index(index, &shadow)),
        );

        // Frozen rows are visible to every snapshot, so a reader that began before the swap sees no gap after it.
        self.begin(link, table).await?;
        link.run(&format!("TRUNCATE {shadow}")).await?;
        layout.copy(link, &shadow, ", FREEZE", |sink| read(staged, sink)).await?;
        for statement in indexes.iter().chain([&format!("ANALYZE {shadow}")]) {
            link.run(statement).await?;
        }
        let mark = self.verify(link, layout, &shadow, &[staged]).await?;
        link.run("COMMIT").await.map(|()| mark)
    }

    pub(super) fn shadow(&self, table: &Described, chunk: Interval) -> String {
        table.with_suffix(&format!("{}_{:08x}", suffix(chunk), tag(&self.run)))
    }

    /// The statements that put the shadows in place. Only these make a reader wait.
    pub(super) async fn swap(
        &self,
        link: &Link,
        table: &Described,
        layout: &Layout<'_>,
        versions: &[&Staged],
    ) -> Result<Vec<String>> {
        let (parent, names) =
            (table.quoted(), versions.iter().map(|staged| text(&bounds_name(staged.chunk))).join(", "));
        let old = format!(
            "SELECT inhrelid::regclass FROM pg_inherits JOIN pg_constraint ON conrelid = inhrelid
             WHERE inhparent = to_regclass({}) AND conname IN ({names})",
            text(&parent)
        );
        let (old, mut statements) = (link.ask(&old).await?.concat().join(", "), Vec::new());
        if !old.is_empty() {
            // Readers do not notice this lock. Waiting for it at length is what makes autovacuum give way.
            link.run(&format!("LOCK ONLY {parent}, {old} IN SHARE UPDATE EXCLUSIVE MODE")).await?;
            statements.push(format!("LOCK ONLY {parent}; DROP TABLE {old}"));
        }
        statements.extend(versions.iter().map(|staged| match staged.rows() {
            // Any that are left are in a partition that someone else attached.
            0 => format!("DELETE FROM {parent} WHERE {}", layout.within(&[staged.chunk])),
            _ => self.attach(table, layout, staged.chunk),
        }));
        Ok(statements)
    }

    pub(super) fn attach(&self, table: &Described, layout: &Layout, chunk: Interval) -> String {
        let (shadow, name) = (self.shadow(table, chunk), quote(&format!("{}{}", table.name, suffix(chunk))));
        let bound = |instant, none: &str| layout.bound(instant).map_or(none.to_owned(), |bound| text(&bound));
        let values = match chunk {
            Interval::ETERNITY => "DEFAULT".to_owned(),
            _ => format!("FOR VALUES FROM ({}) TO ({})", bound(chunk.start, "MINVALUE"), bound(chunk.end, "MAXVALUE")),
        };
        format!(
            "ALTER TABLE {} ATTACH PARTITION {shadow} {values};
             COMMENT ON TABLE {shadow} IS NULL; ALTER TABLE {shadow} RENAME TO {name}",
            table.quoted()
        )
    }

    /// What brings the table's definition up to the job's.
    pub(super) fn alterations(&self, table: &Described, layout: &Layout) -> Vec<String> {
        let name = table.quoted();
        let mut statements = match table.kind {
            Kind::Missing => vec![create_chunked(&name, layout, self.partition_column())],
            _ => layout.definitions().iter().map(|column| format!("ALTER TABLE {name} ADD {column}")).collect(),
        };
        for index in self.missing_indexes(table) {
            // Readers wait from the moment that a column is added.
            let can_go_first = index.columns.iter().flatten().all(|name| table.column(name).is_some());
            statements.insert(if can_go_first { 0 } else { statements.len() }, create_index(&index, &name));
        }
        statements
    }

    /// With no time there is one partition, and any column will do.
    fn partition_column(&self) -> &str {
        let (schema, key) = (&self.job.schema, self.job.key.first().filter(|_| self.key().is_some()));
        let first = || schema.columns.iter().find(|column| column.load).unwrap_or(&schema.columns[0]);
        &schema.time().or(key.map(|&column| &schema.columns[column])).unwrap_or_else(first).name
    }

    /// Grouped or clustered rows are no longer those that had the key.
    fn key(&self) -> Option<Index> {
        let job = self.job;
        let columns = job.key.iter().map(|&column| &job.pinned.columns[column]);
        let applies = !job.key.is_empty()
            && job.group.is_none()
            && job.cluster.is_none()
            && columns.clone().all(|column| column.load);
        applies.then(|| Index { is_unique: true, columns: columns.map(|column| Some(column.name.clone())).collect() })
    }

    /// PostgreSQL allows a unique index across partitions only if it has their column. Else each gets its own.
    fn partition_key(&self, table: &Described) -> Option<Index> {
        self.key()
            .filter(|key| table.kind == Kind::Plain || !key.columns.contains(&Some(self.partition_column().to_owned())))
    }

    fn missing_indexes(&self, table: &Described) -> Vec<Index> {
        let key = self.key().filter(|_| self.partition_key(table).is_none());
        let plain =
            |names: &Vec<String>| Index { is_unique: false, columns: names.iter().cloned().map(Some).collect() };
        let mut missing: Vec<Index> = Vec::new();
        for wanted in key.into_iter().chain(self.config.indexes.iter().map(plain)) {
            let serves = |own: &Index| own.columns == wanted.columns && own.is_unique >= wanted.is_unique;
            if !table.indexes.iter().chain(&missing).any(serves) {
                missing.push(wanted);
            }
        }
        missing
    }
}

pub fn create_chunked(table: &str, layout: &Layout, by: &str) -> String {
    let columns = layout.definitions().join(", ");
    format!("CREATE TABLE {table} ({columns}, CONSTRAINT {OWN_MARK} CHECK (true)) PARTITION BY RANGE ({})", quote(by))
}

fn create_index(Index { is_unique, columns }: &Index, table: &str) -> String {
    let columns = columns.iter().flatten().map(|name| quote(name)).join(", ");
    format!("CREATE {}INDEX ON {table} ({columns})", if *is_unique { "UNIQUE " } else { "" })
}

/// What a partition's name adds to the table's.
fn suffix(chunk: Interval) -> String {
    DateTime::from_timestamp_millis(chunk.start)
        .map_or("_all".to_owned(), |start| start.format("_%Y%m%dt%H%M").to_string())
}

/// A partition is known by this constraint, and not by its name, so only one with just these bounds is ever dropped.
fn bounds_name(chunk: Interval) -> String {
    format!("segmill_{}_{}", chunk.slug(), chunk.length() / 1000)
}
