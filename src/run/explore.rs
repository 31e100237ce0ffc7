//! Tries ways to cluster some chunks. It only reads the sources.

use itertools::Itertools;
use serde::Serialize;
use tokio::task::block_in_place;

use super::replace::Counts;
use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Cluster, Job};
use crate::progress::{Event, Progress};
use crate::shape::{self, SetAside, Summary};

/// Each combination is a pass over all the rows, and six make 63.
const MAX_DIMENSIONS: usize = 6;

pub struct Candidates {
    pub dimensions: Vec<String>,
    pub metrics: Vec<String>,
    pub tolerances: Vec<f64>,
}

#[derive(Serialize)]
pub struct Trial {
    pub dimensions: Vec<String>,
    pub tolerance: f64,
    #[serde(flatten)]
    pub summary: Summary,
}

/// The fewest rows first, those of the mapping included.
pub async fn try_clusters(
    job: &Job,
    named: &[Interval],
    candidates: Candidates,
    options: Options,
    progress: Progress<'_>,
) -> Result<Vec<Trial>> {
    let Candidates { dimensions, metrics, tolerances } = candidates;
    if dimensions.len() > MAX_DIMENSIONS {
        return Err(Error::usage(format!("at most {MAX_DIMENSIONS} dimensions can be tried at once")));
    }
    let input = job.group.as_ref().map_or(&job.pinned, |group| &group.schema);
    let cluster =
        |dimensions: &[String], tolerance| Cluster::new(input, dimensions, &metrics, tolerance).map_err(Error::usage);
    tolerances.iter().try_for_each(|&tolerance| cluster(&dimensions, tolerance).map(drop))?;

    let (run, counts, mut trials) = (Run::new(job, named, options, progress).await?, Counts::default(), Vec::new());
    block_in_place(|| {
        progress(Event::Step("reading"));
        let rows = SetAside::new(input, run.grouped(&counts)?, options.memory / 4)?;
        for dimensions in dimensions.iter().cloned().powerset().skip(1) {
            progress(Event::Step(&format!("trying {}", dimensions.join(", "))));
            let summaries =
                shape::try_tolerances(&cluster(&dimensions, 0.0)?, job.calendar, &rows, &tolerances, options.memory)?;
            let trial = |(summary, &tolerance)| Trial { dimensions: dimensions.clone(), tolerance, summary };
            trials.extend(summaries.into_iter().zip(&tolerances).map(trial));
        }
        Ok::<_, Error>(())
    })?;
    trials
        .sort_by_key(|Trial { summary, tolerance, .. }| (summary.rows_out + summary.mapping_rows, tolerance.to_bits()));
    Ok(trials)
}
