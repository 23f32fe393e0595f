use console::style;
use raylift_runtime::Result;
use raylift_runtime::cluster::{Purpose, Verdict};

use super::ClusterArg;
use crate::context::Context;
use crate::render;

pub(super) async fn run(context: &Context, cluster: ClusterArg) -> Result<u8> {
    let checks = cluster.open_for(context, Purpose::DryRun).await?.doctor().await;
    let ok = checks.iter().all(|check| check.verdict != Verdict::Error);
    let mut rows = Vec::new();
    for check in &checks {
        let verdict = match check.verdict {
            Verdict::Ok => style("ok").green(),
            Verdict::Warning => style("warning").yellow(),
            Verdict::Error => style("error").red(),
        };
        rows.push(vec![verdict.to_string(), check.subject.clone(), check.message.clone()]);
        rows.extend(check.hint.iter().map(|hint| vec![String::new(), String::new(), format!("hint: {hint}")]));
    }
    context.result(&serde_json::json!({"ok": ok, "checks": checks}), || render::table("", &rows));
    Ok(u8::from(!ok))
}
