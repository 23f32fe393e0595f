//! Copying a run's stored files to where the user wants them.

use std::fs::File;
use std::path::Path;

use raylift_core::api::{Error, ErrorKind, Result, Run};
use raylift_core::names::slug;
use raylift_remote::node::transfer::{Downloaded, copy_unpacked, plain};
use raylift_sys::{Environment, files};

use crate::machines::job_files::JobDownload;

/// With no paths, it copies all that is stored. The archive has come from the nodes, so nothing in it is trusted.
pub fn unpack_files(
    env: &Environment,
    archive: &File,
    run: &Run,
    wanted: &JobDownload,
) -> Result<Downloaded> {
    files::private_dir(&env.dirs.cache)?;
    let (unpacked, mut archive) = (
        tempfile::tempdir_in(&env.dirs.cache)?,
        tar::Archive::new(archive),
    );
    archive.set_ignore_zeros(true);
    archive.unpack(unpacked.path()).map_err(|error| {
        let why = raylift_core::api::chain(&error);
        Error::new(
            ErrorKind::Local,
            format!("cannot unpack the files of run `{}`: {why}", run.id),
        )
    })?;
    let is_wanted = |path: &Path| {
        wanted.paths.is_empty() || wanted.paths.iter().any(|it| path.starts_with(plain(it)))
    };
    // A run that had to take another name still replaces what the file's earlier runs have brought.
    let name = run
        .name
        .strip_suffix(&format!("-{}", &run.id[..6.min(run.id.len())]))
        .unwrap_or(&run.name);
    let (to, origin) = (
        env.local()?.resolve(&wanted.directory),
        format!("jobs of {}", slug(name, 60)),
    );
    copy_unpacked(
        env,
        (unpacked.path(), &to),
        is_wanted,
        (&origin, wanted.overwrite),
    )
}

/// Whether the user now has a copy of every file of the run. Until it has ended, another attempt may replace them.
pub fn is_whole_download(run: &Run, wanted: &JobDownload, downloaded: &Downloaded) -> bool {
    let stored = run.download.as_ref();
    let has_more = stored.is_some_and(|it| !it.missing.is_empty() || it.paths != wanted.paths);
    run.state.is_final() && downloaded.skipped.is_empty() && (wanted.paths.is_empty() || !has_more)
}

#[test]
fn only_a_download_of_all_the_last_attempts_files_counts() {
    use raylift_core::api::{RunDownload, RunState};
    let counts = |state, paths: &[&str]| {
        let download = Some(RunDownload {
            paths: vec!["a".into(), "b".into()],
            ..RunDownload::default()
        });
        let wanted = JobDownload::new(
            &Vec::from_iter(paths.iter().map(ToString::to_string)),
            ".",
            false,
        );

        is_whole_download(
            &Run {
                state,
                download,
                ..Run::default()
            },
            &wanted.unwrap(),
            &Downloaded::default(),
        )
    };
    assert!(counts(RunState::Failed, &[]) && counts(RunState::Succeeded, &["a", "b"]));
    assert!(!counts(RunState::Recovering, &[]));
    assert!(!counts(RunState::Succeeded, &["a"]));
}
