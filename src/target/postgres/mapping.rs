//! A clustered job's mapping table, and the view that joins the rows back to it.

use itertools::Itertools;

use super::catalog::{Described, Kind};
use super::columns::Layout;
use super::shadow::{FOLLOW_ACCESS, create_chunked, follow};
use super::{Link, Table};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{GROUP_KEY, MEMBER_COUNT};
use crate::postgres::text;
use crate::schema::quote;
use crate::transform::Stored;

/// What their names add to the table's.
const TABLE: &str = "_groups";
pub const VIEW: &str = "_joined";

impl Table<'_> {
    /// They are written in the transaction that publishes their rows.
    pub fn add_members(&self, members: Vec<Stored>) {
        self.members.lock().expect("no holder panics").extend(members);
    }

    /// Builds the mapping anew if it lacks any member, and gives that table with the statements that put it in place.
    /// No other run may be doing the same.
    ///
    /// A reader with an old snapshot sees a new partition's frozen rows, so their members must be frozen too. That
    /// needs a new table, so the mapping has one partition, which is swapped.
    pub(super) async fn extend_mapping(&self, link: &Link, table: &Described) -> Result<Option<(String, Vec<String>)>> {
        let Some(schema) = self.job.cluster.as_ref().map(|cluster| cluster.mapping()) else { return Ok(None) };
        let mapping = table.beside(link, TABLE).await?;
        let (layout, name) = (Layout::new(&schema, &mapping)?, mapping.quoted());
        if mapping.kind == Kind::Missing {
            link.run(&format!("{}; CREATE INDEX ON {name} ({GROUP_KEY})", create_chunked(&name, &layout, GROUP_KEY)))
                .await?;
        }
        let members = std::mem::take(&mut *self.members.lock().expect("no holder panics"));
        link.run(&format!("CREATE TEMP TABLE members (LIKE {name}) ON COMMIT DROP")).await?;
        layout.copy(link, "pg_temp.members", "", |sink| members.into_iter().try_for_each(sink)).await?;
        let known = format!("SELECT * FROM {name} WHERE {GROUP_KEY} IN (SELECT {GROUP_KEY} FROM pg_temp.members)");
        let new = format!("(TABLE pg_temp.members EXCEPT {known})");
        if link.value(&format!("SELECT EXISTS {new}")).await? == "f" {
            return Ok(None);
        }
        let shadow = self.shadow(&mapping, Interval::ETERNITY);
        link.run(&format!("CREATE TABLE {shadow} (LIKE {name} INCLUDING ALL)")).await?;
        link.run(&follow(link, &mapping, &shadow, FOLLOW_ACCESS).await?.join("; ")).await?;
        link.copy_frozen(&format!("TABLE {name} UNION ALL {new}"), &shadow).await?;
        link.run(&format!("ANALYZE {shadow}")).await?;
        // By its place and not its name, which some other table may have.
        let old = format!(
            "SELECT 'DROP TABLE ' || inhrelid::regclass FROM pg_inherits WHERE inhparent = to_regclass({})",
            text(&name)
        );
        let mut statements = link.ask(&old).await?.concat();
        statements.push(self.attach(&mapping, &layout, Interval::ETERNITY));
        Ok(Some((shadow, statements)))
    }

    /// Refuses a mapping that segmill did not make, or that does not fit.
    pub(super) async fn check_mapping(&self, link: &Link, table: &Described) -> Result<()> {
        let Some(cluster) = &self.job.cluster else { return Ok(()) };
        let mapping = table.beside(link, TABLE).await?;
        let schema = cluster.mapping();
        let is_same = || {
            mapping.columns.iter().map(|own| &own.name).sorted().eq(schema.columns.iter().map(|own| &own.name).sorted())
        };
        match mapping.kind {
            Kind::Missing if table.beside(link, VIEW).await?.kind == Kind::Missing => Ok(()),
            Kind::Missing => Err(Error::usage(format!(
                "{} exists, and a clustered job needs that name for its view",
                table.with_suffix(VIEW)
            ))
            .note("Rename it, or give `datasource` another name.")),
            Kind::Chunked if is_same() => Layout::new(&schema, &mapping).map(drop),
            _ => Err(Error::usage(format!("{} is not a mapping of this job's dimensions", mapping.quoted()))
                .note("Give `datasource` another name.")),
        }
    }

    /// Those of the chunks in `rows` that have a group without just its members in the mapping, with a message.
    /// `rebuilt` is a mapping that is not yet in place.
    pub(super) async fn unmapped(
        &self,
        link: &Link,
        table: &Described,
        rows: &str,
        chunks: &[Interval],
        rebuilt: Option<&String>,
    ) -> Result<Vec<(Interval, String)>> {
        if self.job.cluster.is_none() {
            return Ok(Vec::new());
        }
        let mapping = table.beside(link, TABLE).await?;
        let members = match mapping.kind {
            Kind::Missing => "0".to_owned(),
            _ => format!(
                "(SELECT count(*) FROM {} m WHERE m.{GROUP_KEY} = used.{GROUP_KEY})",
                rebuilt.unwrap_or(&mapping.quoted())
            ),
        };
        let query = |bucket: &str, rows: &str| {
            let used = format!("SELECT DISTINCT {bucket} AS bucket, {GROUP_KEY}, {MEMBER_COUNT} FROM {rows} OFFSET 0");
            format!("SELECT bucket, count(*) FROM ({used}) AS used WHERE {MEMBER_COUNT} <> {members} GROUP BY 1")
        };
        let buckets = self.layout(table)?.buckets(link, rows, chunks, query).await?;
        let why = |groups: &str| format!("{groups} groups do not have their members in {}", mapping.quoted());
        Ok(buckets.into_iter().map(|bucket| (bucket.interval, why(&bucket.values[0]))).collect())
    }

    /// The statement that the view needs, if any. A view can only gain columns at its end.
    pub(super) async fn view(&self, link: &Link, table: &Described) -> Result<Option<String>> {
        let Some(cluster) = &self.job.cluster else { return Ok(None) };
        let (view, input) = (table.beside(link, VIEW).await?, &cluster.input.columns);
        let old = view.columns.iter().map(|column| column.name.as_str());
        let names: Vec<&str> =
            old.chain(input.iter().filter(|column| column.load).map(|column| column.name.as_str())).unique().collect();
        let select = |&name: &&str| {
            let is_dimension = cluster.dimensions.iter().any(|&column| input[column].name == name);
            format!("{}.{}", if is_dimension { "m" } else { "r" }, quote(name))
        };
        Ok((names.len() > view.columns.len()).then(|| {
            format!(
                "CREATE OR REPLACE VIEW {} AS SELECT {} FROM {} r JOIN {} m USING ({GROUP_KEY})",
                view.quoted(),
                names.iter().map(select).join(", "),
                table.quoted(),
                table.with_suffix(TABLE)
            )
        }))
    }
}
