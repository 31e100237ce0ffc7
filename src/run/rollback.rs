//! Serves earlier rows again, as a new version.

use std::collections::BTreeMap;

use super::decide::Decisions;
use super::report::{Done, Ending, Report};
use super::session::Session;
use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::{Entry, Ledger, Terms};
use crate::progress::Progress;
use crate::stage;
use crate::version::{Cause, Feed, SegmentName, Staged, Version};

/// `to` is a version, or in an upsert a run, as `history` numbers them. Without it, the latest change is undone.
pub async fn rollback(
    job: &Job,
    named: &[Interval],
    to: Option<u64>,
    options: Options,
    progress: Progress<'_>,
) -> Result<Report> {
    let undo = async |run: &mut Run, session: &mut Session| match job.mode {
        // This is the rerun of a rollback that was cut short, and must not go back a second time.
        _ if to.is_none() && !session.finished_rollback.chunks.is_empty() => {
            Ok(std::mem::take(&mut session.finished_rollback))
        }
        Mode::Upsert => run.undo_runs(session, to).await,
        _ => run.undo_versions(&mut session.ledger, to).await,
    };
    Run::new(job, named, options, progress).await?.exclusively(named, Terms::default(), undo).await
}

enum Earlier {
    /// With the number of the version that first had these rows.
    Ours(u32, Staged),
    Theirs(Vec<SegmentName>),
}

impl Run<'_> {
    async fn undo_versions(&self, ledger: &mut Ledger, to: Option<u64>) -> Result<Report> {
        let loaded = self
            .named
            .iter()
            .filter_map(|&chunk| Some((chunk, ledger.chunk(chunk).filter(|state| state.versions > 0)?)));
        let kept = ledger
            .versions(loaded.clone().flat_map(|(chunk, state)| state.kept().map(move |kept| (chunk, kept))))
            .await?;
        let chunks: Vec<Interval> = loaded.map(|(chunk, _)| chunk).collect();
        if chunks.is_empty() {
            return Err(Error::usage("segmill has loaded nothing in that interval, so there is nothing to roll back"));
        }
        let (mut decisions, mut current) = Decisions::begin(self, ledger, &chunks).await?;
        let mut foreign = Vec::new();
        for chunk in chunks {
            let versions: Vec<&Version> =
                kept.iter().map(|(_, version)| version).filter(|version| version.chunk() == chunk).collect();
            let earlier = self.choose(chunk, &versions, current.get(&chunk), to);
            match earlier.map_err(|why| {
                Error::usage(format!("{}: {why}", chunk.brief())).note("`segmill history` lists what is kept.")
            })? {
                Earlier::Ours(number, staged) => {
                    let version = Version {
                        is_held: true,
                        ..Version::new(ledger.next_number(chunk), Cause::Rollback(number), staged)
                    };
                    decisions.put(ledger, version, current.remove(&chunk));
                }
                Earlier::Theirs(segments) => foreign.push((chunk, segments)),
            }
        }
        self.check_files(&decisions)?;
        for (chunk, segments) in foreign {
            self.warn(&format!(
                "{} goes back to another loader's segments, so queries may show a brief gap",
                chunk.brief()
            ));
            // Should this run end here, the chunk is known to be unverified.
            self.announce(ledger, vec![chunk]).await?;
            let returned = self
                .target
                .druid()
                .expect("only Druid has segments")
                .bring_back(&decisions.before, chunk, &segments)
                .await;
            decisions.done.push(
                returned.map_or_else(|error| Done::failed(chunk, error), |()| Done { chunk, ending: Ending::Returned }),
            );
        }
        Ok(self.carry_out(ledger, decisions, Vec::new()).await)
    }

    fn choose(
        &self,
        chunk: Interval,
        versions: &[&Version],
        current: Option<&Version>,
        to: Option<u64>,
    ) -> Result<Earlier, String> {
        let find = |number: u64| {
            versions
                .iter()
                .find(|version| u64::from(version.number) == number)
                .ok_or(format!("version {number} is not kept"))
        };
        let first_with =
            |version: &Version| if let Cause::Rollback(number) = version.cause { number } else { version.number };
        let ours = |version: &&Version| Earlier::Ours(first_with(version), version.staged.clone());
        match to {
            Some(0) => Ok(match find(1).ok().filter(|first| !first.replaced.is_empty()) {
                Some(first) => Earlier::Theirs(first.replaced.clone()),
                None => Earlier::Ours(0, stage::empty(self.job, chunk)),
            }),
            Some(number) => find(number).map(ours),
            // A second rollback goes further back, and does not undo the first.
            None => match first_with(current.ok_or("it has another loader's rows; name a version with --to")?).into() {
                number if find(number).is_ok_and(|version| !version.replaced.is_empty()) => {
                    Ok(Earlier::Theirs(find(number)?.replaced.clone()))
                }
                0 | 1 => Err("it has no earlier version; `--to 0` would clear it".to_owned()),
                number => find(number - 1).map(ours),
            },
        }
    }

    /// Puts the chunks, the key index, the deleted keys, the watermark and the applied files back, all together.
    async fn undo_runs(&self, Session { ledger, rules, .. }: &mut Session, to: Option<u64>) -> Result<Report> {
        let runs = ledger.runs();
        let first = match to {
            None => runs.len().checked_sub(1),
            Some(to) => runs.iter().position(|run| run.record == to).map(|kept| kept + 1),
        };
        let Some(undone @ [oldest, ..]) = first.map(|first| &runs[first..]) else {
            return Err(Error::usage("there is no such run to roll back")
                .note("`segmill history` lists the runs that are kept."));
        };
        let records = ledger.read_records(undone.iter().map(|run| run.record).chain(oldest.feed_before)).await?;
        let feed = oldest.feed_before.and_then(|record| records[&record].event.feed().cloned());
        let feed = feed.unwrap_or(Feed { keyed_by: self.stored_feed(ledger)?.keyed_by, ..Feed::default() });
        // Each chunk goes back to the version before the first that those runs made.
        let mut wanted = BTreeMap::new();
        for version in undone.iter().rev().flat_map(|run| records[&run.record].event.versions()) {
            wanted.insert(version.chunk(), version.number - 1);
        }
        let kept = wanted.iter().filter(|&(_, &number)| number > 0).map(|(&chunk, &number)| {
            let kept = ledger.chunk(chunk).and_then(|state| state.kept().find(|kept| kept.version == number));
            kept.map(|kept| (chunk, kept))
                .ok_or_else(|| Error::usage(format!("version {number} of {chunk} is no longer kept")))
        });
        let earlier = ledger.versions(kept.collect::<Result<Vec<_>>>()?.into_iter()).await?;

        let together = vec![Entry::Feed(feed), Entry::Undone(oldest.record), Entry::Paused(true)];
        let (mut decisions, mut current) =
            Decisions::begin(self, ledger, &Vec::from_iter(wanted.keys().copied())).await?;
        for (chunk, number) in wanted {
            let earlier = earlier.iter().map(|(_, version)| version).find(|version| version.chunk() == chunk);
            let staged = earlier.map_or_else(|| stage::empty(self.job, chunk), |version| version.staged.clone());
            let is_held = earlier.is_some_and(|version| version.is_held);
            let version =
                Version { is_held, ..Version::new(ledger.next_number(chunk), Cause::Rollback(number), staged) };
            match rules.discarding(chunk, chrono::Utc::now()) {
                Some(_) => decisions.done.push(Done { chunk, ending: self.expire(version, None) }),
                None => decisions.put(ledger, version, current.remove(&chunk)),
            }
        }
        self.check_files(&decisions)?;
        let report = self.carry_out(ledger, decisions, together).await;
        if ledger.is_paused() {
            self.warn("the job is paused until `ingest --force`");
        }
        Ok(report)
    }
}
