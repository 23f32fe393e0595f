//! What `down` leaves on hosts that stay on.

use raylift_core::api::Result;
use raylift_core::config::Config;
use raylift_core::text::shorten;
use raylift_remote::node::{Shell, docker};
use raylift_remote::scripts;

/// Removes raylift's own marks from the host, and describes what stays there.
pub(crate) async fn left_behind(shell: &Shell, config: &Config) -> Result<Vec<String>> {
    let on_host = |target: &String| match shell.container {
        Some(_) => docker::staging_path(config, target),
        None => target.clone(),
    };
    let mounts: Vec<_> = config.file_mounts.keys().map(on_host).collect();
    let args: Vec<_> = [&shell.node, &shell.cluster_slug, config.ray_temp_dir()]
        .into_iter()
        .chain(mounts.iter().map(String::as_str))
        .collect();
    let script = [scripts::NODE_DIR, scripts::FIND_RAY, scripts::LEFT_BEHIND].concat();
    let printed = shell.transport.script(&script, &args, b"").await?.stdout;
    let describe = |line: &str| {
        let (kind, path) = line.split_once(' ')?;
        let what = match kind {
            "logs" => "Ray's logs, and what jobs wrote in their working directories",
            "environments" => "Python environments, which make the next launch quick",
            "controller" => "the autoscaler's program, which the next launch need not upload",
            "trash" => "files that uploads have replaced",
            _ => "a mount",
        };
        Some(format!(
            "{} ({what})",
            shorten(&shell.reporter.clean(path), 300)
        ))
    };
    Ok(printed.lines().take(100).filter_map(describe).collect())
}
