//! The status page. `maud` escapes every value that is put into it.

use std::path::Path;

use indicatif::HumanCount;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use url::form_urlencoded;

use super::Condition;
use crate::error::Result;
use crate::job::{Job, Mode};
use crate::run::{Cell, ChunkStatus, Grid, Past, Status, word};

pub struct Shown {
    pub name: String,
    pub condition: Condition,
    /// None while the job's file has never been read.
    pub status: Result<Option<Status>>,
}

pub fn overview(jobs: &[Shown], days: usize) -> Markup {
    let legend = [
        ("loaded s0", "few rows"),
        ("loaded s3", "many rows"),
        ("thin", "thin"),
        ("missing", "missing"),
        ("failed", "failed"),
        ("unverified", "unverified"),
        ("running", "running"),
        ("held", "held"),
        ("empty", "no rows"),
        ("expired", "expired"),
    ];
    frame(
        "Status",
        html! {
            p.legend { @for (class, meaning) in legend { span { i class={ "cell " (class) } {} (meaning) } } }
            @for job in jobs { (section(job, days)) }
            @if jobs.is_empty() { p { "The folder has no job files." } }
            p.quiet { "Show the last " @for days in [14, 60, 366] { a href={ "?days=" (days) } { (days) } " " } "days" }
        },
    )
}

fn section(Shown { name, condition, status }: &Shown, days: usize) -> Markup {
    let known = status.as_ref().ok().and_then(Option::as_ref).zip(condition.job.as_ref());
    let badges = [
        (condition.file_error.is_some(), "failed", "broken file"),
        (condition.error.is_some(), "failed", "failing"),
        (condition.is_stale, "thin", "stale"),
        (known.is_some_and(|(status, _)| status.is_paused), "held", "paused"),
    ];
    html! { section {
        h2 { (name) @for (_, class, word) in badges.iter().filter(|(holds, ..)| *holds) { span class={ "badge " (class) } { (word) } } }
        @if let Some((status, job)) = known {
            p.quiet {
                (job.datasource) " · " (format!("{:?}", job.mode).to_lowercase()) " · times in " (job.calendar.zone)
                @for (what, time) in [("loaded until", status.loaded_until), ("next run", condition.next_run)] {
                    @if let Some(time) = time { " · " (what) " " (time.with_timezone(&job.calendar.zone).format("%Y-%m-%d %H:%M")) }
                }
                @if job.schedule.is_none() { " · no schedule" }
            }
            (grid(name, &Grid::new(job.calendar, &status.chunks, days)))
        }
        @for error in [condition.file_error.as_ref(), condition.error.as_ref(), status.as_ref().err().map(|error| &error.message)].into_iter().flatten() {
            pre.error { (error) }
        }
    } }
}

fn grid(job: &str, grid: &Grid) -> Markup {
    let link = |cell: Cell| {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("job", job), ("interval", &cell.span.brief())])
            .finish();
        let class = if cell.is_thin { "thin".to_owned() } else { word(cell.state) };
        let title = format!("{}: {class}, {} rows", cell.span.brief(), HumanCount(cell.rows));
        html! { a class={ "cell " (class) " s" (cell.shade) } href={ "chunk?" (query) } title=(title) aria-label=(title) {} }
    };
    html! {
        @if grid.lines.is_empty() { p { "Nothing has been loaded yet." } } @else {
            table.grid {
                tr { th {} @for column in &grid.columns { th { (column) } } }
                @for (label, cells) in &grid.lines {
                    tr { th.label { (label) } @for cell in cells { td { @if let Some(cell) = cell { (link(*cell)) } } } }
                }
            }
        }
    }
}

pub fn chunks(name: &str, path: &Path, job: &Job, chunks: &[ChunkStatus], history: &[Past]) -> Markup {
    let path = shlex::try_quote(&path.to_string_lossy()).map(String::from).unwrap_or_default();
    frame(
        name,
        html! { @for chunk in chunks {
            @let versions: Vec<&Past> = history.iter().filter(|past| past.interval == chunk.interval).collect();
            @let interval = format!(" --interval {}", chunk.interval.brief());
            section {
                h2 { (chunk.interval.brief()) span class={ "badge " (word(chunk.state)) } { (word(chunk.state)) } }
                @if let Some(error) = &chunk.error { pre.error { (error) } }
                h3 { "To load it again" }
                pre { "segmill ingest " (path) (interval) }
                @if versions.len() > 1 {
                    h3 { "To undo the last change" }
                    pre { "segmill rollback " (path) @if job.mode != Mode::Upsert { (interval) } }
                }
                @if let Some(newest) = versions.first() { (versions_table(&versions)) (figures(newest)) }
            }
        } },
    )
}

fn versions_table(versions: &[&Past]) -> Markup {
    html! {
        h3 { "Versions" }
        table.list {
            tr { th { "Version" } th { "Made by" } th { "Read at" } th.number { "Rows" } th { "Digest" } }
            @for past in versions { tr {
                td { (past.version) @if past.is_current { " (current)" } }
                td { (past.cause) }
                td { (past.at.format("%Y-%m-%d %H:%M:%S UTC")) }
                td.number { (HumanCount(past.rows)) }
                td { code { (&past.digest[..12]) } }
            } }
        }
    }
}

fn figures(past: &Past) -> Markup {
    html! {
        @if past.rows > 0 {
            h3 { "Figures of version " (past.version) }
            table.list {
                tr { th { "Column" } th.number { "Not null" } th.number { "Sum" } }
                @for (name, count) in past.figures.non_null.iter().filter(|(name, _)| !name.starts_with("__")) {
                    tr { td { (name) } td.number { (HumanCount(*count)) } td.number { @if let Some(sum) = past.figures.sums.get(name) { (sum) } } }
                }
            }
        }
    }
}

fn frame(title: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="60";
                title { (title) " · segmill" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { h1 { a href="./" { "segmill" } span { (title) } } (content) }
        }
    }
}
