//! Following a job's tries, and keeping their logs in one file with nothing repeated.

use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::run::{Outcome, Try};
use raylift_sys::lock;
use tokio::time::sleep;

use super::{Watcher, World, is_outage};
use crate::results::is_ray_gone;

/// The stream of the log tells of the job's end at once, unless it has hung.
const POLL_JOB_EVERY: Duration = Duration::from_secs(20);

impl<W: World> Watcher<'_, W> {
    /// The first of this cluster's tries whose log may still be written. The file only grows.
    fn next_log(&self, tries: usize) -> Option<usize> {
        let record = &lock(&self.record).0;
        let (first, current) = (
            record.launch.first_try,
            record.log_position.map_or(0, |(at, _)| at),
        );
        let is_open = |index: &usize| {
            first + *index as u32 >= current && !record.attempts_here()[*index].log_is_complete
        };
        (0..tries).find(is_open)
    }

    /// Makes this try's the log that is written, and returns how much of it is there.
    fn begin_log(&self, index: usize) -> Result<usize> {
        let size = self.world.log_size();
        self.change(|record, _| {
            let number = record.launch.first_try + index as u32;
            let position = record
                .log_position
                .filter(|(at, _)| *at == number)
                .unwrap_or((number, size));
            record.log_position = Some(position);
            size.saturating_sub(position.1) as usize
        })
    }

    async fn follow_log(&self, index: usize, id: &str) -> Result<()> {
        let (mut known, mut written) = (self.begin_log(index)?, Ok(true));
        let mut on_text = |text: &str| {
            let (old, new) = text.as_bytes().split_at(known.min(text.len()));
            known -= old.len();
            if matches!(written, Ok(true)) {
                written = self.world.append_log(new, false);
            }
        };
        self.world.follow(&self.record(), id, &mut on_text).await?;
        // A log that is cut off is given up, by moving on to the next try's.
        let (is_whole, size) = (
            written? && self.world.append_log(b"", true)?,
            self.world.log_size(),
        );
        self.change(|record, _| match is_whole {
            true => record.complete_log(index),
            false => {
                record.log_position = record.log_position.map(|(number, _)| (number + 1, size))
            }
        })
    }

    async fn read_tries(&self, retries: bool) -> Result<Vec<Try>> {
        let tries = self.world.tries(&self.record(), retries).await?;
        self.change(|record, now| record.saw_tries(&tries, now))?;
        Ok(tries)
    }

    async fn poll_until_ended(&self, index: usize) -> Result<()> {
        loop {
            sleep(POLL_JOB_EVERY).await;
            if self
                .read_tries(false)
                .await?
                .get(index)
                .is_none_or(|it| it.end.is_some())
            {
                return Ok(());
            }
        }
    }

    /// Returns whether the job is over on this cluster.
    async fn follow_one_try(&self) -> Result<bool> {
        let tries = self.read_tries(true).await?;
        if tries.is_empty() || lock(&self.record).0.launch.budget.is_settled(&tries) {
            return Ok(true);
        }
        self.explain(None)?;
        match self.next_log(tries.len()) {
            Some(index) if tries[index].end.is_some() => {
                match self.follow_log(index, &tries[index].id).await {
                    // The log of a try that is over must not keep the next from being shown.
                    Err(error) if !is_outage(&error) => drop(self.begin_log(index + 1)?),
                    followed => followed?,
                }
            }
            Some(index) => tokio::select! {
                biased;
                followed = self.follow_log(index, &tries[index].id) => followed?,
                polled = self.poll_until_ended(index) => polled?,
            },
            None => self.poll_until_ended(tries.len() - 1).await?,
        }
        Ok(false)
    }

    pub(super) async fn until_job_is_over(&self) -> Result<()> {
        let mut failures = 0;
        loop {
            match self.follow_one_try().await {
                Ok(true) => return Ok(()),
                Ok(false) => failures = 0,
                Err(error) if is_ray_gone(&error) => return Ok(()),
                Err(error) => {
                    failures += 1;
                    if failures > 1 {
                        self.explain(Some(format!("its job cannot be seen just now: {error}")))?;
                    }
                    sleep(Duration::from_secs(failures.min(30))).await;
                }
            }
        }
    }

    pub(super) fn conclude(&self, outcome: &Outcome, is_running: bool) -> Result<()> {
        self.change(|record, now| record.record_tries(&outcome.tries, now))?;
        let first = self
            .next_log(outcome.tries.len())
            .unwrap_or(outcome.tries.len());
        for (index, one) in outcome.tries.iter().enumerate().skip(first) {
            let Some(log) = outcome.logs.get(&one.id) else {
                continue;
            };
            let (known, offset) = (
                self.begin_log(index)?,
                outcome
                    .log_offsets
                    .get(&one.id)
                    .map_or(0, |at| *at as usize),
            );
            let Some(known) = known.checked_sub(offset) else {
                let gap = format!(
                    "\n[the cluster could not keep {} bytes of this log]\n",
                    offset - known
                );
                self.world.append_log((gap + log).as_bytes(), true)?;
                self.begin_log(index + 1)?;
                continue;
            };
            let rest = log.as_bytes().get(known..).unwrap_or_default();
            if self.world.append_log(rest, true)? && one.end.is_some() {
                self.change(|record, _| record.complete_log(index))?;
            }
        }
        self.change(|record, now| record.conclude(outcome, is_running, now))
    }
}
