//! Deals each chunk's rows into ranges of `partition_by`, one for each segment.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::SetAside;
use super::keys::{CHUNK_BYTES, Keys};
use crate::error::Result;
use crate::job::Job;
use crate::spill::Pile;
use crate::threads::{self, Queue};
use crate::transform::Flow;

/// Enough that a range is within a tenth of the size that was meant.
const SAMPLES_PER_RANGE: usize = 500;

/// `rows_that_fit` says how many rows, of so many bytes each, one segment can be made from.
pub fn partition<'a>(
    job: &'a Job,
    rows: Flow,
    memory: usize,
    rows_that_fit: impl Fn(f64) -> usize,
) -> Result<Flow<'a>> {
    let rows = SetAside::new(&job.schema, rows, memory / 2)?;
    let bytes: usize = rows.pieces.iter().map(|piece| piece.staging_bytes).sum();
    let range_rows = job.segment_rows.min(rows_that_fit(bytes as f64 / rows.rows().max(1) as f64)).max(1);
    let starts = range_starts(job, &rows, range_rows)?;

    let (pile, ranges) = (Pile::new(job.schema.fields(), memory / 2), Mutex::new(BTreeMap::<usize, Vec<u32>>::new()));
    rows.flow().drain(|pour| {
        let (mut keys, mut writers) = (Keys::new(&job.schema, &job.partition_by, job.calendar), BTreeMap::new());
        pour(&mut |stored| {
            let mut rows_by_range = BTreeMap::<usize, Vec<usize>>::new();
            for row in 0..stored.rows() {
                let key = keys.of(&stored, row);
                rows_by_range.entry(starts.partition_point(|start| start.as_slice() <= key)).or_default().push(row);
            }
            rows_by_range.iter().try_for_each(|(&range, rows)| {
                writers
                    .entry(range)
                    .or_insert_with(|| pile.writer(starts.len() + 1))
                    .push(&stored, Some(rows))
                    .map(drop)
            })
        })?;
        for (range, writer) in writers {
            let pieces = writer.finish()?;
            ranges.lock().expect("no holder panics").entry(range).or_default().extend(pieces);
        }
        Ok(())
    })?;

    let (pieces, ranges) = (pile.take_pieces(), ranges.into_inner().expect("no holder panics"));
    let ranges = Queue::new(ranges.into_values().collect());
    let flow = Flow::new(threads::count(), move |drain| {
        threads::on_each(threads::count(), || {
            while let Some(range) = ranges.next() {
                drain(&mut |sink| range.iter().try_for_each(|&piece| pile.read(&pieces[piece as usize], None, sink)))?;
            }
            Ok(())
        })
    });
    Ok(flow.cut())
}

/// The key at which each range but the first begins. Equal keys share a range.
fn range_starts(job: &Job, rows: &SetAside, range_rows: usize) -> Result<Vec<Vec<u8>>> {
    let (stride, samples) = ((range_rows / SAMPLES_PER_RANGE).max(1), Mutex::new(Vec::new()));
    rows.flow().drain(|pour| {
        let (mut keys, mut skip) = (Keys::new(&job.schema, &job.partition_by, job.calendar), 0);
        pour(&mut |stored| {
            let mut samples = samples.lock().expect("no holder panics");
            while skip < stored.rows() {
                samples.push(keys.of(&stored, skip).to_vec());
                // Uneven steps do not fall in with a pattern in the rows.
                skip += 1 + xxhash_rust::xxh3::xxh3_64(&samples.len().to_le_bytes()) as usize % (2 * stride - 1);
            }
            skip -= stored.rows();
            Ok(())
        })
    })?;
    let mut samples = samples.into_inner().expect("no holder panics");
    samples.sort_unstable();
    let mut starts = Vec::new();
    for chunk in samples.chunk_by(|a, b| a[..CHUNK_BYTES] == b[..CHUNK_BYTES]) {
        let ranges = (chunk.len() * stride).div_ceil(range_rows);
        starts.push(chunk[0][..CHUNK_BYTES].to_vec());
        starts.extend((1..ranges).map(|range| chunk[chunk.len() * range / ranges].clone()));
    }
    starts.dedup();
    Ok(starts)
}
