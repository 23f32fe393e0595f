//! The server's dashboard. Its bundle is committed, so that only those who change it need Node.js.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use raylift_rig::checkout;

use crate::tools::{self, run};

fn directory() -> PathBuf {
    checkout().join("host/server/web")
}

fn npm(args: &[&str]) -> Result<()> {
    run(Command::new("npm").args(args).current_dir(directory()))
}

/// Returns the `node` that the browser tests run with.
pub(crate) fn install() -> Result<PathBuf> {
    let [lock, installed] =
        ["package-lock.json", "node_modules/.installed"].map(|name| directory().join(name));
    if std::fs::read(&installed).ok() != Some(fs_err::read(&lock)?) {
        npm(&["ci", "--no-audit", "--no-fund", "--loglevel=error"])?;
        fs_err::copy(lock, installed)?;
    }
    raylift_rig::which("node").ok_or_else(|| anyhow::anyhow!("`node` is not installed"))
}

pub(crate) fn build() -> Result<()> {
    install().and_then(|_| npm(&["run", "--silent", "build"]))
}

pub(crate) fn lint() -> Result<()> {
    if !tools::in_ci() && raylift_rig::which("npm").is_none() {
        eprintln!("SKIPPED the dashboard's types, lints and bundle: they need `npm`");
        return Ok(());
    }
    let bundle =
        || ["dist/app.js", "dist/style.css"].map(|name| std::fs::read(directory().join(name)).ok());
    let before = bundle();
    build()?;
    ensure!(
        before == bundle(),
        "`host/server/web/dist` was out of date, and has been built again: commit it"
    );
    npm(&["run", "--silent", "check"])
}
