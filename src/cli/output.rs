//! What a command prints.

use indicatif::HumanCount;
use serde::Serialize;
use serde_json::Value;

use super::progress::Display;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::run::{ChunkReport, Report, word};

/// A command's result in both its forms. It may have something to show and still have failed.
pub struct Output {
    pub text: String,
    pub json: Value,
    pub error: Option<Error>,
}

impl Output {
    pub fn of_load(report: &Report, display: Display, if_none: &str) -> Result<Self> {
        let line = |chunk: &ChunkReport| {
            let rows_in = chunk.rows_in.map(|rows| format!("  from {} rows", HumanCount(rows))).unwrap_or_default();
            let restored =
                chunk.restored.map(|number| format!("  with the rows of version {number}")).unwrap_or_default();
            chunk_line(chunk.interval, &word(chunk.outcome), chunk.rows, chunk.version) + &rows_in + &restored + "\n"
        };
        let mut text: String = if report.chunks.is_empty() && report.error().is_none() {
            format!("{if_none}\n")
        } else {
            report.chunks.iter().map(line).collect()
        };
        if let Some(summary) = &report.cluster {
            let [rows_in, rows_out, groups] = [summary.rows_in, summary.rows_out, summary.groups].map(HumanCount);
            let worst = 100.0 * summary.worst_error;
            text += &format!("clustered {rows_in} rows into {rows_out}, in {groups} groups; worst error {worst:.3}%\n");
        }
        let mut output = Self::new(text, report)?;
        output.json["warnings"] = display.finish().into();
        Ok(Self { error: report.error(), ..output })
    }

    pub fn new(text: String, json: impl Serialize) -> Result<Self> {
        Ok(Self { text, json: serde_json::to_value(json).map_err(Error::bug)?, error: None })
    }
}

/// One line of a listing of chunks.
pub fn chunk_line(interval: Interval, word: &str, rows: u64, version: Option<u32>) -> String {
    let interval = interval.brief();
    let held = version.map(|version| format!("{:>13} rows  version {version}", HumanCount(rows).to_string()));
    format!("{interval}  {word:<10}{}", held.unwrap_or_default()).trim_end().to_owned()
}

/// Columns of text, lined up. The first is set to the left, and the others to the right.
pub fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> =
        [header.iter().map(|&name| name.to_owned()).collect()].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let rest: String = row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!("  {cell:>width$}")).collect();
        format!("{:<1$}{rest}", row[0], widths[0]).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
