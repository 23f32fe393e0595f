//! Keeping a tenant's cluster for a while when its results are too large for the server.

use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::run::Record;
use raylift_core::shell::quote;
use raylift_sys::files::write_durable;
use serde_json::json;

use super::OUTCOME;
use crate::controller::read_json;
use crate::run_store::RunDirectory;

/// Long enough for a night. The machines are billed meanwhile.
const KEPT_HOURS: u64 = 12;
/// It holds the limit that was too small, so that the files are not copied again until that changes.
const REFUSAL: &str = "over-quota.json";

/// Whether the only copy of the latest launch's results is on a cluster that is kept for them.
pub(crate) fn waits_for_quota(run: &RunDirectory, record: &Record) -> bool {
    !record.run.state.is_final() && is_waiting(&run.results(record.launch.number))
}

fn is_waiting(directory: &Path) -> bool {
    directory.join(REFUSAL).exists() && !directory.join(OUTCOME).exists()
}

pub(super) struct QuotaWait {
    path: PathBuf,
    limit_mib: u32,
    refused_mib: Option<u32>,
    since: u64,
}

impl QuotaWait {
    /// None once the wait is over.
    pub(super) fn read(directory: &Path, limit_mib: u32, now: u64) -> Option<Self> {
        let path = directory.join(REFUSAL);
        let (refused_mib, since) = read_json(&path).unwrap_or((None, now));
        (now < since + KEPT_HOURS * 3600).then_some(Self {
            path,
            limit_mib,
            refused_mib,
            since,
        })
    }

    pub(super) fn may_fit(&self) -> bool {
        self.refused_mib
            .is_none_or(|refused| refused < self.limit_mib)
    }

    /// Notes that the files do not fit.
    pub(super) fn begin(&self) -> Result<()> {
        let refusal = json!([self.limit_mib, self.since]).to_string();
        Ok(write_durable(&self.path, refusal.as_bytes())?)
    }

    /// Tells the user of both ways to get the files.
    pub(super) fn error(&self, cluster: &str, job: &str, paths: &[String]) -> Error {
        let mut download = format!("raylift job download {} {}", quote(cluster), quote(job));
        download.extend(paths.iter().map(|path| format!(" --path {}", quote(path))));
        let message = format!(
            "the job's files are larger than the tenant's `upload_mib` of {}, so its cluster is kept for up to {KEPT_HOURS} hours; \
             ask the operator to raise that limit, or copy them with `{download}` and then cancel the run",
            self.limit_mib
        );
        Error::new(ErrorKind::Quota, message)
    }
}

#[test]
fn a_higher_limit_gets_another_try_and_does_not_prolong_the_wait() {
    let directory = tempfile::tempdir().unwrap();
    let at = |limit, hours: u64| QuotaWait::read(directory.path(), limit, hours * 3600);
    let fits = |limit, hours| at(limit, hours).map(|wait| wait.may_fit());
    assert_eq!(fits(10, 1), Some(true));
    assert!(!is_waiting(directory.path()));
    at(10, 1).unwrap().begin().unwrap();
    assert_eq!(
        [fits(10, 2), fits(5, 2), fits(20, 2)],
        [false, false, true].map(Some)
    );
    at(20, 6).unwrap().begin().unwrap();
    assert_eq!([fits(20, 12), fits(20, 13)], [Some(false), None]);

    assert!(is_waiting(directory.path()));
    write_durable(&directory.path().join(OUTCOME), b"{}").unwrap();
    assert!(!is_waiting(directory.path()));
}
