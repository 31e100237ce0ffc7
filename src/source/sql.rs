//! What every SQL source does with a user's query and column names.

use super::{Request, Scope};
use crate::error::{Error, Result, nearest};
use crate::interval::Interval;
use crate::job::Relation;
use crate::transform::Window;

/// A user's query, split at each `{{start}}` and `{{end}}`.
pub struct Template<'a> {
    pieces: Vec<(&'a str, Bound)>,
    tail: &'a str,
}

#[derive(Clone, Copy)]
enum Bound {
    Start,
    End,
}

impl<'a> Template<'a> {
    pub fn new(query: &'a str) -> Self {
        let (mut pieces, mut tail, mut searched) = (Vec::new(), without_terminator(query), 0);
        while let Some(open) = tail[searched..].find("{{").map(|open| searched + open) {
            let (name, after) = tail[open + 2..].split_once("}}").unwrap_or_default();
            let bound = match name.trim().to_lowercase().as_str() {
                "start" => Bound::Start,
                "end" => Bound::End,
                _ => {
                    searched = open + 1;
                    continue;
                }
            };
            // Quotes around a bound are a habit from text templates. Here it is a value already.
            let before = &tail[..open];
            let (before, after) = before.strip_suffix('\'').zip(after.strip_prefix('\'')).unwrap_or((before, after));
            pieces.push((before, bound));
            (tail, searched) = (after, 0);
        }
        Self { pieces, tail }
    }

    pub fn has_bounds(&self) -> bool {
        !self.pieces.is_empty()
    }

    pub fn render(&self, chunk: Interval, literal: impl Fn(i64) -> String) -> String {
        let piece = |&(text, bound): &(&str, Bound)| match bound {
            Bound::Start => text.to_owned() + &literal(chunk.start),
            Bound::End => text.to_owned() + &literal(chunk.end),
        };
        self.pieces.iter().map(piece).collect::<String>() + self.tail
    }
}

/// The query with bounds that take in all time.
pub fn unbounded(query: &str, literal: impl Fn(i64) -> String) -> String {
    Template::new(query).render(Interval::ALL, literal)
}

/// The query as something to select from. The line break ends a comment on its last line.
pub fn subquery(query: &str) -> String {
    format!("(\n{query}\n) AS source")
}

/// Drops the semicolon that ends a query, which cannot stand in a subquery, and any comments after it.
fn without_terminator(query: &str) -> &str {
    let only_comments = |rest: &str| {
        rest.lines()
            .map(|line| line.trim_matches([';', ' ', '\t', '\r']))
            .all(|line| line.is_empty() || line.starts_with("--"))
    };
    let terminator = query.match_indices(';').find(|&(at, _)| {
        let is_quoted = query[..at].matches('\'').count() % 2 == 1 && query[at..].contains('\'');
        only_comments(&query[at..]) && !is_quoted
    });
    terminator.map_or(query, |(at, _)| &query[..at]).trim()
}

/// The position of a column among the source's: by exact name, or else by the one that differs only in case.
pub fn find_column(name: &str, source: &[&str]) -> Result<usize> {
    match super::positions_named(name, source, |own| own.to_lowercase() == name.to_lowercase())[..] {
        [position] => Ok(position),
        [] => Err(Error::usage(format!(
            "the source has no column `{name}`; did you mean `{}`? It has {}",
            nearest(name, source.iter().copied()).unwrap_or_default(),
            source.join(", ")
        ))),
        _ => Err(Error::usage(format!("the source has more than one column named `{name}`: give each its own name"))),
    }
}

/// The position among the source's of each column to read.
pub fn find_columns(request: &Request, relation: &Relation, source: &[&str]) -> Result<Vec<usize>> {
    let columns = request.schema.columns.iter();
    let positions = columns.map(|column| find_column(&column.name, source)).collect::<Result<Vec<_>>>()?;
    let changed_at = request.changed_at.and_then(|name| find_column(name, source).ok());
    match (relation, (0..source.len()).find(|position| !positions.contains(position) && changed_at != Some(*position)))
    {
        (Relation::Query(_), Some(extra)) => Err(Error::usage(format!(
            "the query returns `{}`, which is not pinned: add it to [columns], or leave it out of the query",
            source[extra]
        ))),
        _ => Ok(positions),
    }
}

/// The query to run for each window of a request, with its bounds written by `literal`.
pub fn queries(query: &str, request: &Request, literal: impl Fn(i64) -> String) -> Vec<(String, Window)> {
    let template = Template::new(query);
    match request.scope {
        // Each chunk gets its own bounds, so its rows do not depend on which others were loaded with it.
        Scope::Chunks(chunks) if template.has_bounds() => {
            let window = |chunk| if request.schema.has_time { Window::Promised(chunk) } else { Window::All };
            chunks.iter().map(|&chunk| (template.render(chunk, &literal), window(chunk))).collect()
        }
        _ => vec![(template.render(Interval::ALL, literal), request.window())],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_become_values_however_they_are_typed() {
        let template = Template::new("SELECT '{{1,2}}' WHERE t >= '{{ start }}' AND t < {{END}}; -- it's done\n");
        let rendered = template.render(Interval { start: 1, end: 2 }, |instant| format!("<{instant}>"));
        assert_eq!(rendered, "SELECT '{{1,2}}' WHERE t >= <1> AND t < <2>");
    }

    #[test]
    fn only_a_final_semicolon_is_dropped() {
        assert_eq!(without_terminator("SELECT 1;;\r\n\r\n"), "SELECT 1");
        assert_eq!(without_terminator("SELECT 'a; --b'"), "SELECT 'a; --b'");
        assert_eq!(without_terminator("SELECT 1; SELECT 2"), "SELECT 1; SELECT 2");
    }
}
