//! The two halves of a load, for machines that share nothing but the store.

use std::collections::BTreeMap;

use chrono::Utc;

use super::report::Report;
use super::session::Session;
use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::Job;
use crate::ledger::{Ledger, Shard, Terms};
use crate::progress::Progress;
use crate::stage;
use crate::stop;
use crate::version::Staged;

/// Stages the job's share of these chunks. Druid is not asked anything.
pub async fn stage_shard(
    job: &Job,
    named: &[Interval],
    name: &str,
    options: Options,
    progress: Progress<'_>,
) -> Result<Shard> {
    let (run, attempt) = (Run::new(job, named, options, progress).await?, Utc::now());
    let mut ledger = run.open_ledger().await?;
    // It holds no chunk, and only keeps `gc` from its files.
    let lease = ledger.lease(&run.id, &[], job.lease, Terms::default()).await?;
    let staged = stop::unless_stopped(async {
        run.step("staging");
        let staged = run.stage_anew(named).await?.staged;
        let chunks = staged.into_iter().map(|staged| (staged.clone(), ledger.basis(staged.chunk)));
        let (number, count) = job.share.map_or((1, 1), |share| (share.number + 1, share.count));
        let fingerprint = job.fingerprint.clone();
        let shard = Shard {
            run: name.to_owned(),
            number,
            count,
            fingerprint,
            attempt,
            began: run.began,
            chunks: chunks.collect(),
        };
        ledger.check_unfenced(&run.id).await?;
        run.uploads.keep();
        ledger.add_shard(&run.id, &shard).await.map(|()| shard)
    })
    .await;
    run.uploads.discard(|_| true).await;
    lease.release().await;
    staged
}

pub async fn publish_shards(
    job: &Job,
    named: &[Interval],
    name: &str,
    options: Options,
    progress: Progress<'_>,
) -> Result<Report> {
    let publish = async |run: &mut Run, session: &mut Session| {
        run.refuse_own_source().await?;
        let outline = run.guard_schema(&session.ledger).await?;
        let shards = run.complete_set(&session.ledger, name).await?;
        let staged = run.join(&session.ledger, &shards).await?;
        run.began = shards.iter().map(|shard| shard.began).fold(run.began, Ord::min);
        run.step("guarding");
        Ok(match run.decide(session, staged).await {
            Ok(decisions) => {
                run.commit(&mut session.ledger, outline).await?;
                run.carry_out(&mut session.ledger, decisions, Vec::new()).await
            }
            Err(error) => run.record_failure(&mut session.ledger, error).await,
        })
    };
    Run::new(job, named, options, progress).await?.exclusively(named, Terms::default(), publish).await
}

impl Run<'_> {
    /// The latest attempt at each shard.
    async fn complete_set(&self, ledger: &Ledger, name: &str) -> Result<Vec<Shard>> {
        let mut attempts: Vec<Shard> = ledger.shards(Some(name)).await?.into_iter().map(|(_, shard)| shard).collect();
        attempts.sort_by_key(|shard| shard.attempt);
        let refuse = |why: String| Err(Error::data(format!("run `{name}` cannot be published: {why}")));
        let Some(count) = attempts.last().map(|shard| shard.count) else {
            return refuse("nothing is staged under that name".to_owned());
        };
        let mut latest: BTreeMap<u32, Shard> = attempts.into_iter().map(|shard| (shard.number, shard)).collect();
        let mut shards = Vec::new();
        for number in 1..=count {
            let Some(shard) = latest.remove(&number) else {
                return refuse(format!("shard {number}/{count} is not staged"));
            };
            let differences = [
                (shard.count != count, "as one of another number of shards"),
                (shard.fingerprint != self.job.fingerprint, "from another job file or release of segmill"),
                (!shard.chunks.iter().map(|(staged, _)| &staged.chunk).eq(&self.named), "for another interval"),
            ];
            if let Some((_, how)) = differences.iter().find(|(differs, _)| *differs) {
                return refuse(format!("shard {number}/{count} was staged {how}: stage it again"));
            }
            shards.push(shard);
        }
        Ok(shards)
    }

    async fn join(&self, ledger: &Ledger, shards: &[Shard]) -> Result<Vec<Staged>> {
        let current = ledger.current(&self.named).await?;
        let join = |(position, &chunk): (usize, &Interval)| {
            let (mut whole, mut is_unmoved) = (stage::empty(self.job, chunk), true);
            for (part, basis) in shards.iter().map(|shard| shard.chunks[position].clone()) {
                whole.rows_in = part.rows_in.into_iter().chain(whole.rows_in).reduce(|a, b| a + b);
                whole.add(part.files, part.figures, part.digest);
                is_unmoved &= basis == ledger.basis(chunk);
            }
            // Publishing twice is harmless.
            if is_unmoved
                || current.get(&chunk).is_some_and(|current| current.staged.digest == whole.digest && !current.is_held)
            {
                return Ok(whole);
            }
            Err(Error::data(format!(
                "{} has changed since its shards began to read, so their rows may be the older ones",
                chunk.brief()
            ))
            .note("Stage them all again."))
        };
        self.named.iter().enumerate().map(join).collect()
    }
}
