//! One file, or part of one, on its way to a sink: which of its columns are the job's, and what to say of a fault.

use super::{Queue, SourceFile};
use crate::error::{Error, Result, excerpt, nearest};
use crate::job::Files;
use crate::schema::{Column, Type};
use crate::source::{Batch, Sink, positions_named};
use crate::transform::Pinner;

pub struct Rows<'a, 'p> {
    pub file: &'a SourceFile,
    pub queue: &'a Queue,
    pub pinner: Pinner<'p>,
    pub sink: Sink<'a>,
}

impl<'p> Rows<'_, 'p> {
    pub fn columns(&self) -> &'p [Column] {
        &self.pinner.schema().columns
    }

    pub fn options(&self) -> &Files {
        &self.queue.options
    }

    pub fn is_full_load(&self) -> bool {
        self.options().layout.is_full_load(&self.file.object.key)
    }

    pub fn flush(&mut self) -> Result<()> {
        let file = Some((self.file.object.key.as_str(), self.pinner.first_number()));
        (self.sink)(Batch { frame: self.pinner.take_frame()?, file })
    }

    /// The position of each column among a file's names, which may differ in case, spaces and punctuation.
    pub fn find_columns(&self, names: &[&str]) -> Result<Vec<Option<usize>>> {
        let find = |column: &Column| {
            // A name that is exactly another column's is that column's.
            let is_free = |name: &str| self.columns().iter().all(|other| other.name != name);
            let is_alike = |name: &str| plain_name(name) == plain_name(&column.name) && is_free(name);
            match positions_named(&column.name, names, is_alike)[..] {
                [] => Ok(None),
                [position] => Ok(Some(position)),
                _ => Err(Error::data(format!(
                    "{} has more than one column named `{}`",
                    self.file.address(),
                    column.name
                ))),
            }
        };
        self.columns().iter().map(find).collect()
    }

    /// Fails if the file lacks a column that it needs. One that only deletes needs only the key.
    pub fn require(&self, has: impl Fn(usize) -> bool, names: &[&str], only_deletes: bool) -> Result<()> {
        let is_needed = |(position, column): &(usize, &Column)| match column.pinned {
            Type::Op => self.options().needs_op && !self.is_full_load(),
            _ => !column.keep && (!only_deletes || self.queue.key.contains(position)),
        };
        match self.columns().iter().enumerate().filter(is_needed).find(|&(position, _)| !has(position)) {
            None => Ok(()),
            Some((_, Column { name, .. })) => Err(Error::data(format!(
                "{} has no column `{name}`; did you mean `{}`? It has {}",
                self.file.address(),
                nearest(name, names.iter().copied()).unwrap_or_default(),
                excerpt(&names.join(", "), 300)
            ))),
        }
    }

    pub fn fault(&self, line: u64, why: impl std::fmt::Display) -> Error {
        Error::data(format!("line {line} of {}: {why}", self.file.address()))
    }
}

pub fn plain_name(name: &str) -> String {
    name.chars().filter(|c| !c.is_whitespace() && !"_-".contains(*c)).flat_map(char::to_lowercase).collect()
}
