use clap::{Args, FromArgMatches};
use raylift_core::api::Result;
use raylift_core::config::DEFAULT_FILE;

use super::run::{self, RunArgs};
use crate::context::Context;

const JOB: &str = include_str!("../../../../examples/where.py");

pub(super) async fn run(context: &Context) -> Result<u8> {
    context.require_no_server("`demo`")?;
    let directory = tempfile::tempdir()?;
    fs_err::write(directory.path().join("cluster.yaml"), DEFAULT_FILE)?;
    fs_err::write(directory.path().join("where.py"), JOB)?;
    // A name of its own, so that it touches no cluster of the user's.
    let (place, name) = (
        directory.path().display().to_string(),
        format!("demo-{:04x}", fastrand::u16(..)),
    );
    let file = format!("{place}/cluster.yaml");
    let words = [
        "run",
        &file,
        "--yes",
        "--cluster-name",
        &name,
        "--working-dir",
        &place,
        "--",
        "python where.py",
    ];
    let parsed = RunArgs::augment_args(clap::Command::new("run")).get_matches_from(words);
    run::run(
        context,
        RunArgs::from_arg_matches(&parsed).expect("the words are valid"),
    )
    .await
}
