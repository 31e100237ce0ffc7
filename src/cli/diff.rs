use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use serde_json::json;

use super::progress::Display;
use super::{Global, Output, table};
use crate::error::Result;
use crate::run;
use crate::shape::{Comparison, Sums};

#[derive(Args)]
#[command(after_help = "Example: segmill diff specs/quotes.toml --interval 2026-03-01T10")]
pub struct Diff {
    /// The job file
    job: PathBuf,
    /// The chunks to compare with the source
    #[arg(long)]
    interval: String,
}

impl Diff {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let (job, display) = (global.job_to_read(&self.job)?, Display::new());
        let named = job.calendar.chunks(&self.interval)?;
        let Comparison { chunks, examples, sums } =
            run::diff(&job, &named, global.options(), &|event| display.show(event)).await?;

        let counts = chunks.iter().map(|(chunk, one)| {
            [chunk.brief()]
                .into_iter()
                .chain([one.added, one.removed, one.changed, one.same].map(|rows| HumanCount(rows).to_string()))
                .collect()
        });
        let mut text = table(&["chunk", "added", "removed", "changed", "same"], counts);
        if !sums.is_empty() {
            let rows = sums.iter().map(|Sums { column, before, after }| {
                vec![
                    column.clone(),
                    before.clone(),
                    after.clone(),
                    if before == after { "" } else { "differs" }.to_owned(),
                ]
            });
            text += &format!("\n{}", table(&["sum of", "loaded", "source", ""], rows));
        }
        for example in &examples {
            text += "\n";
            text.extend(
                [("-", &example.before), ("+", &example.after)]
                    .iter()
                    .filter_map(|(sign, row)| Some(format!("{sign} {}\n", row.as_ref()?))),
            );
        }
        let chunks = chunks.iter().map(|(interval, one)| {
            json!({"interval": interval, "added": one.added, "removed": one.removed, "changed": one.changed, "same": one.same})
        });
        Output::new(text, json!({"chunks": Vec::from_iter(chunks), "sums": sums, "examples": examples}))
    }
}
