//! The manual as a site with a search box.

use anyhow::Result;
use raylift_rig::checkout;

use crate::tools::{conda_program, run};

const MDBOOK: &str = "mdbook=0.5.2";
const LYCHEE: &str = "lychee=0.23.0";

/// Builds it, and checks each link within it and the top-level pages, down to the heading. Links to other sites are not followed.
pub(crate) fn build() -> Result<()> {
    let site = checkout().join("target/site");
    run(conda_program(MDBOOK)?
        .args(["build", "docs", "--dest-dir"])
        .arg(&site))?;
    run(conda_program(LYCHEE)?
        .args([
            "--offline",
            "--include-fragments",
            "--no-progress",
            "--root-dir",
        ])
        .arg(&site)
        .arg(site.join("**/*.html"))
        .arg(checkout().join("*.md")))?;
    println!("{}", site.join("index.html").display());
    Ok(())
}
