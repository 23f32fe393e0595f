//! Asking Slurm whether it would take each node type's job.

use raylift_sdk::{Check, Cluster, Error, Result};

use crate::Slurm;
use crate::site::{Site, failure};

pub(crate) fn checks(cluster: &Cluster<Slurm>) -> Result<Vec<Check>> {
    let (site, mut checks) = (Site::of(cluster), Vec::new());
    for (name, node_type) in &cluster.node_types {
        let is_head = name == cluster.head_node_type() && !cluster.on_head;
        if node_type.max_workers == 0 && !is_head {
            continue;
        }
        // On the head the question is whether it may submit at all, whatever is full or down today.
        let mut options = node_type.node_config.arguments();
        options.retain(|it| {
            !cluster.on_head
                || ["--account=", "--partition=", "--qos=", "--time="]
                    .iter()
                    .any(|start| it.starts_with(start))
        });
        let printed = site.run("try", &Vec::from_iter(options.iter().map(String::as_str)))?;
        let start = printed
            .split_once(" to start at ")
            .and_then(|(_, rest)| rest.split(' ').next());
        let outcome = match printed.ends_with("accepted\n") {
            true => Ok(format!(
                "Slurm would start it at {}",
                start.unwrap_or("some time").replace('T', " ")
            )),
            false if cluster.on_head => {
                let error = failure(&printed);
                let message = format!(
                    "this site's compute nodes may not submit jobs for `{name}`. {}",
                    error.message
                );
                Err(Error { message, ..error })
            }
            false => Err(failure(&printed)),
        };
        checks.push(Check::new(format!("job of `{name}`"), outcome));
    }
    Ok(checks)
}
