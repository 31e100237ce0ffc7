use std::path::PathBuf;

use clap::Args;
use console::{Color, style};

use super::{Global, Output, chunk_line, word};
use crate::error::Result;
use crate::run::{self, Cell, ChunkStatus, Grid, State};

#[derive(Args)]
#[command(after_help = "Example: segmill status specs/quotes.toml --days 30")]
pub struct Status {
    /// The job file
    job: PathBuf,
    /// List these chunks [default: draw a grid, and list the chunks that need a look]
    #[arg(long)]
    interval: Option<String>,
    /// The lines of the grid
    #[arg(long, default_value = "14", conflicts_with = "interval")]
    days: u16,
}

impl Status {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job_to_read(&self.job)?;
        let named = self.interval.map(|interval| job.calendar.chunks_around(&interval)).transpose()?;
        let status = run::status(&job, named.as_deref(), global.options().now()).await?;
        let mut text = match named {
            _ if status.chunks.is_empty() => format!("nothing has been loaded into {} yet\n", job.datasource),
            Some(_) => status.chunks.iter().map(line).collect(),
            None => {
                let notable: String =
                    status.chunks.iter().filter(|chunk| chunk.state >= State::Running).map(line).collect();
                format!(
                    "{}, in {}\n{}\n{notable}",
                    job.datasource,
                    job.calendar.zone,
                    draw(&Grid::new(job.calendar, &status.chunks, self.days.into()))
                )
            }
        };
        text.extend(status.is_paused.then_some("the job is paused until `ingest --force`\n"));
        Output::new(text, status)
    }
}

fn line(chunk: &ChunkStatus) -> String {
    let cause = chunk.error.as_ref().and_then(|error| error.lines().next()).map(|cause| format!("\n  {cause}"));
    chunk_line(chunk.interval, &word(chunk.state), chunk.rows, chunk.version) + &cause.unwrap_or_default() + "\n"
}

fn draw(grid: &Grid) -> String {
    let width = grid.lines.first().map_or(0, |(label, _)| label.len());
    let mut text = format!("{:width$} {}\n", "", grid.columns.join(" "));
    for (label, cells) in &grid.lines {
        let cells: Vec<String> = cells.iter().map(|cell| cell.map_or("  ".to_owned(), mark)).collect();
        text += &format!("{label} {}\n", cells.join(" ").trim_end());
    }
    text + "▂▄▆█ rows  ~~ thin  .. missing  !! failed  ?? unverified  >> running  == held  -- no rows  xx expired\n"
}

fn mark(cell: Cell) -> String {
    let (mark, colour) = match cell.state {
        State::Loaded if cell.is_thin => ("~~", Color::Yellow),
        State::Loaded => (["▂▂", "▄▄", "▆▆", "██"][cell.shade], Color::Green),
        State::Expired => ("xx", Color::White),
        State::Cleared | State::Empty => ("--", Color::White),
        State::Running => (">>", Color::Blue),
        State::Held => ("==", Color::Magenta),
        State::Missing => ("..", Color::Red),
        State::Unverified => ("??", Color::Red),
        State::Failed => ("!!", Color::Red),
    };
    style(mark).fg(colour).to_string()
}
