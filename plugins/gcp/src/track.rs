//! Seeing several machines' operations through at once, over as many calls as that takes.

use raylift_sdk::http::Request;
use raylift_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Api, Failure, Operation};

const KINDS: [ErrorKind; 8] = [
    ErrorKind::InvalidConfig,
    ErrorKind::Denied,
    ErrorKind::NotFound,
    ErrorKind::Quota,
    ErrorKind::NoCapacity,
    ErrorKind::Throttled,
    ErrorKind::Transient,
    ErrorKind::Other,
];

/// Where the work on one machine stands.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// Its next step is to be chosen from how it is now.
    #[default]
    Look,
    /// With the result, where this is its last step.
    Wait(Operation, Option<String>),
    /// It is being deleted, and then fails for lack of capacity.
    Withdraw(Operation, String),
    Done(String),
    Failed {
        kind: usize,
        message: String,
        hint: Option<String>,
        retry_after_ms: Option<u32>,
    },
}

/// What to do next about one machine.
pub(crate) enum Next {
    /// With the result, where this is its last step.
    Send(Request, Option<String>),
    /// Deletes a request that has found no capacity, for this reason.
    Withdraw(Request, String),
    /// Something else must end first.
    Later,
    Done(String),
    Fail(Error),
}

impl From<Error> for Stage {
    fn from(
        Error {
            kind,
            message,
            hint,
            retry_after_ms,
        }: Error,
    ) -> Self {
        Self::Failed {
            kind: kind as usize,
            message,
            hint,
            retry_after_ms,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) round: u32,
    /// When each was first seen in a queue, in Unix milliseconds.
    pub(crate) queued_since: Vec<Option<u64>>,
    pub(crate) stages: Vec<Stage>,
}

impl Progress {
    pub(crate) fn resume(state: &Option<Value>, count: usize) -> Result<Self> {
        let Some(state) = state else {
            return Ok(Self {
                round: 0,
                queued_since: vec![None; count],
                stages: vec![Stage::Look; count],
            });
        };
        let earlier = Self::deserialize(state)?;
        Ok(Self {
            round: earlier.round + 1,
            ..earlier
        })
    }

    /// `on_failure` judges an operation that has ended badly.
    pub(crate) fn poll(&mut self, api: &Api, on_failure: impl Fn(Failure) -> Stage) -> Result<()> {
        let waiting = |stage: &Stage| {
            if let Stage::Wait(operation, _) | Stage::Withdraw(operation, _) = stage {
                Some(operation.poll())
            } else {
                None
            }
        };
        let replies = api.all(self.stages.iter().filter_map(waiting));
        for (stage, reply) in self
            .stages
            .iter_mut()
            .filter(|stage| matches!(stage, Stage::Wait(..) | Stage::Withdraw(..)))
            .zip(replies)
        {
            let (next, has_fingerprint) = match stage.clone() {
                Stage::Wait(_, Some(result)) => (Stage::Done(result), false),
                Stage::Withdraw(_, why) => (Error::new(ErrorKind::NoCapacity, why).into(), false),
                _ => (Stage::Look, true),
            };
            match reply.map(|operation| Operation::outcome(&operation)) {
                Ok(None) => {}
                Ok(Some(Ok(()))) => *stage = next,
                Ok(Some(Err(failure))) if has_fingerprint && failure.is_stale() => {
                    *stage = Stage::Look
                }
                Ok(Some(Err(failure))) => *stage = on_failure(failure),
                Err(failure) if failure.may_pass() => {}
                // The work may well go on, so this is no refusal of it.
                Err(failure) if failure.status != 404 => {
                    return Err(Error {
                        kind: ErrorKind::Transient,
                        ..failure.error
                    });
                }
                Err(_) => *stage = Stage::Look,
            }
        }
        Ok(())
    }

    /// The host tries a failed call again with the same state, which must not just repeat its failures.
    pub(crate) fn reopen(&mut self) {
        let may_pass = |kind: usize| {
            [ErrorKind::Transient, ErrorKind::Throttled]
                .iter()
                .any(|passing| *passing as usize == kind)
        };
        self.stages
            .iter_mut()
            .filter(|stage| matches!(stage, Stage::Failed { kind, .. } if may_pass(*kind)))
            .for_each(|stage| *stage = Stage::Look);
    }

    /// The places of those whose next step is to be chosen.
    pub(crate) fn open(&self) -> Vec<usize> {
        (0..self.stages.len())
            .filter(|at| matches!(self.stages[*at], Stage::Look))
            .collect()
    }

    /// Sends all the steps at once. `on_failure` judges a request that is not accepted.
    pub(crate) fn advance(
        &mut self,
        api: &Api,
        steps: Vec<(usize, Next)>,
        on_failure: impl Fn(Failure) -> Stage,
    ) {
        let request = |(_, next): &(usize, Next)| {
            if let Next::Send(request, _) | Next::Withdraw(request, _) = next {
                Some(request.clone())
            } else {
                None
            }
        };
        let mut replies = api.all(steps.iter().filter_map(request)).into_iter();
        for (at, next) in steps {
            self.stages[at] = match next {
                Next::Later => Stage::Look,
                Next::Done(result) => Stage::Done(result),
                Next::Fail(error) => error.into(),
                Next::Send(_, result) => match replies.next() {
                    Some(Ok(started)) => Stage::Wait(api.operation(&started), result),
                    // Only a step before the last sets labels or metadata on the way.
                    Some(Err(failure)) if result.is_none() && failure.is_stale() => Stage::Look,
                    Some(Err(failure)) => on_failure(failure),
                    None => Stage::Look,
                },
                Next::Withdraw(_, why) => match replies.next() {
                    Some(Ok(started)) => Stage::Withdraw(api.operation(&started), why),
                    _ => Stage::Look,
                },
            };
        }
    }

    /// A result for each, once all have one. Until then, how many have none.
    pub(crate) fn results(&self) -> Result<Vec<Result<String>>, usize> {
        let result = |stage: &Stage| match stage.clone() {
            Stage::Done(result) => Some(Ok(result)),
            Stage::Failed {
                kind,
                message,
                hint,
                retry_after_ms,
            } => {
                let kind = KINDS
                    .into_iter()
                    .find(|known| *known as usize == kind)
                    .unwrap_or(ErrorKind::Other);
                Some(Err(Error {
                    kind,
                    message,
                    hint,
                    retry_after_ms,
                }))
            }
            Stage::Look | Stage::Wait(..) | Stage::Withdraw(..) => None,
        };
        let results: Vec<_> = self.stages.iter().filter_map(result).collect();
        if results.len() == self.stages.len() {
            Ok(results)
        } else {
            Err(self.stages.len() - results.len())
        }
    }
}
