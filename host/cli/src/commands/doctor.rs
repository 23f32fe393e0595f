use console::style;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{count, quoted};
use raylift_runtime::{Purpose, Verdict};
use serde_json::json;

use super::ClusterArg;
use crate::context::Context;
use crate::render;

pub(super) async fn run(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let options = cluster.naming.open(context, Purpose::DryRun);
    let checks = super::open(context, Some(&cluster.cluster), options)
        .await?
        .doctor()
        .await?;
    let failed: Vec<_> = checks
        .iter()
        .filter(|check| check.verdict == Verdict::Error)
        .collect();
    let mut document = json!({"ok": failed.is_empty(), "checks": checks});
    if let Some(first) = failed.first() {
        let subjects = quoted(failed.iter().map(|check| &check.subject));
        let mut error = Error::new(
            ErrorKind::Other,
            format!("{} failed: {subjects}", count(failed.len(), "check")),
        );
        error.hint.clone_from(&first.hint);
        document["error"] = json!(error);
    }
    let (mut rows, mut below) = (Vec::new(), String::new());
    for check in &checks {
        let verdict = match check.verdict {
            Verdict::Ok => style("ok").green(),
            Verdict::Warning => style("warning").yellow(),
            Verdict::Error => style("error").red(),
        };
        rows.push(vec![
            verdict.to_string(),
            check.subject.clone(),
            check.message.clone(),
        ]);
        // The later lines of a hint may be a file to copy, so they are not indented.
        if let Some(hint) = &check.hint {
            let (first, rest) = hint.split_once('\n').unwrap_or((hint, ""));
            rows.push(vec![String::new(), String::new(), format!("hint: {first}")]);
            below.extend((!rest.is_empty()).then(|| format!("\n{rest}")));
        }
    }
    context.result(&document, || render::table("", &rows) + &below);
    Ok(u8::from(!failed.is_empty()))
}
