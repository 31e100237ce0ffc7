//! A job's `[source]` or `[inputs]`, and the `transform` that combines them.

use indexmap::IndexMap;
use toml::Spanned;

use super::config::Config;
use super::source::SourceTable;
use super::toml_file::TomlFile;
use super::{Mode, Source, columns};
use crate::error::Result;
use crate::query::{Query, natural_type};
use crate::schema::{Column, Schema};

pub type Inputs = IndexMap<String, Spanned<SourceTable>>;

pub struct Reader<'a> {
    pub file: &'a TomlFile,
    pub config: &'a Config,
    pub mode: Mode,
    pub pinned: &'a Schema,
    pub transform: Option<Spanned<String>>,
}

impl Reader<'_> {
    pub fn read(self, source: Option<Spanned<SourceTable>>, inputs: Inputs) -> Result<(Vec<Source>, Option<Query>)> {
        let inputs = match source {
            Some(source) if inputs.is_empty() => Inputs::from([("source".to_owned(), source)]),
            None if !inputs.is_empty() => inputs,
            _ => return Err(self.file.error(0..0, "a job needs either [source] or some [inputs.NAME]")),
        };
        let second = inputs.get_index(1).map(|(_, input)| input.span());
        if let Some(span) = self.transform.as_ref().map(Spanned::span).or(second).filter(|_| self.mode == Mode::Upsert)
        {
            let why =
                "an upsert reads one source as it is, since a change in one input says nothing of the combined rows";
            return Err(self.file.error(span, why).note("Use `mode = \"snapshot\"`, or combine them in a query."));
        }
        let sources = inputs.into_iter().map(|(name, input)| self.source(name, input)).collect::<Result<Vec<_>>>()?;
        let transform = self.transform.as_ref().map(|sql| {
            self.query(sql.get_ref(), &sources)
                .map_err(|why| self.file.error(sql.span(), format!("`transform`: {why}")))
        });
        Ok((sources, transform.transpose()?))
    }

    fn source(&self, name: String, mut written: Spanned<SourceTable>) -> Result<Source> {
        let (span, input) = (written.span(), written.get_mut());
        let (own, time, whole) = (input.columns.take(), input.time.take(), input.whole);
        let refuse = |why: &str| Err(self.file.error(span.clone(), why));
        let schema = match own {
            _ if self.transform.is_none() && (own.is_some() || time.is_some() || whole.is_some()) => {
                return refuse(
                    "without a `transform`, every input has the job's [columns] and `time`, and takes no `columns`, `time` or `whole`",
                );
            }
            _ if self.transform.is_none() => self.pinned.clone(),
            None => {
                return refuse("with a `transform`, each input pins its own `columns`, and [columns] pins the result");
            }
            Some(_) if time.is_some() && (whole == Some(true) || self.mode != Mode::Replace) => {
                return refuse("an input that is read whole, as all are in a snapshot, takes no `time`");
            }
            Some(own) => {
                let is_filtered = self.mode == Mode::Replace && whole != Some(true);
                let shared = self.pinned.time().filter(|time| is_filtered && own.contains_key(&time.name));
                let time = time.or_else(|| shared.map(|time| Spanned::new(span.clone(), time.name.clone())));
                columns::schema(self.file, own, time.as_ref(), self.pinned.zone)?
            }
        };
        Source::new(self.file, self.config, name, written, self.mode, schema)
    }

    fn query(&self, sql: &str, sources: &[Source]) -> Result<Query, String> {
        let tables: Vec<(&str, &[Column])> =
            sources.iter().map(|source| (&*source.name, &*source.schema.columns)).collect();
        let query = Query::new(sql, &tables, self.pinned.zone)?;
        for (name, data_type) in &query.columns {
            if self.pinned.position(name).is_err() {
                return Err(format!("it returns `{name}`, which is not pinned: add it to [columns], or leave it out"));
            }
            natural_type(data_type).ok_or_else(|| format!("`{name}` is a {data_type}, which no type pins: cast it"))?;
        }
        match self.pinned.columns.iter().find(|column| query.columns.iter().all(|(name, _)| *name != column.name)) {
            Some(Column { name, .. }) => Err(format!("it returns no column `{name}`, which [columns] pins")),
            None => Ok(query),
        }
    }
}
