//! Keeping a tenant's cluster for a while when its results are too large for the server.

use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::files::write_durable;
use serde_json::json;

use crate::controller::read_json;

/// Long enough for a night. The machines are billed meanwhile.
const KEPT_HOURS: u64 = 12;

pub(super) struct QuotaWait {
    /// It holds the limit that was too small, so that the files are not copied again until that changes.
    path: PathBuf,
    limit_mib: u32,
    refused_mib: Option<u32>,
    since: u64,
    download_arguments: String,
}

impl QuotaWait {
    /// None once the wait is over. The error tells the user to give `job download` these arguments.
    pub(super) fn read(
        directory: &Path,
        limit_mib: u32,
        now: u64,
        download_arguments: String,
    ) -> Option<Self> {
        let path = directory.join("over-quota.json");
        let (refused_mib, since) = read_json(&path).unwrap_or((None, now));
        (now < since + KEPT_HOURS * 3600).then_some(Self {
            path,
            limit_mib,
            refused_mib,
            since,
            download_arguments,
        })
    }

    /// Fails where the files are known not to fit.
    pub(super) fn check(&self) -> Result<()> {
        let limit = self.limit_mib;
        if self.refused_mib.is_none_or(|refused| refused < limit) {
            return Ok(());
        }
        let message = format!(
            "they are larger than the tenant's `upload_mib` of {limit}, so its cluster is kept for up to {KEPT_HOURS} hours; \
             ask the operator to raise that limit, or copy them with `raylift job download {}` and then cancel the run",
            self.download_arguments
        );
        Err(Error::new(ErrorKind::Quota, message))
    }

    /// Notes that the files do not fit, and fails.
    pub(super) fn begin(&mut self) -> Result<()> {
        self.refused_mib = Some(self.limit_mib);
        write_durable(
            &self.path,
            json!([self.limit_mib, self.since]).to_string().as_bytes(),
        )?;
        self.check()
    }
}

#[test]
fn a_higher_limit_gets_another_try_and_does_not_prolong_the_wait() {
    let directory = tempfile::tempdir().unwrap();
    let at =
        |limit, hours: u64| QuotaWait::read(directory.path(), limit, hours * 3600, String::new());
    let fits = |limit, hours| at(limit, hours).map(|wait| wait.check().is_ok());
    assert_eq!(fits(10, 1), Some(true));
    assert_eq!(
        at(10, 1).unwrap().begin().unwrap_err().kind,
        ErrorKind::Quota
    );
    assert_eq!(
        [fits(10, 2), fits(5, 2), fits(20, 2)],
        [false, false, true].map(Some)
    );
    at(20, 6).unwrap().begin().unwrap_err();
    assert_eq!([fits(20, 12), fits(20, 13)], [Some(false), None]);
}
