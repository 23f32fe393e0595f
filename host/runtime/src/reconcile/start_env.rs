//! The variables of start commands.

use raylift_core::config::Recipe;
use raylift_core::plan::{Action, Plan, Step};
use raylift_core::shell::Variables;
use raylift_plugin::machine::Host;
use serde_json::{Value, json};

use super::Reconciliation;
use super::progress::JoinInfo;

impl Reconciliation {
    fn usage_stats_are_off(&self) -> bool {
        let env = &self.cluster.env;
        let saved = env
            .local()
            .ok()
            .and_then(|user| std::fs::read(user.home.join(".ray/config.json")).ok())
            .and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
        let by_file = saved.is_some_and(|saved| saved["usage_stats"] == false);
        self.options.disable_usage_stats
            || env
                .variable("RAY_USAGE_STATS_ENABLED")
                .map_or(by_file, |value| value == "0")
    }

    /// Ray's own notice goes only to the head's log.
    pub(crate) fn tell_of_usage_reports(&self, plan: &Plan) {
        let is_new = plan
            .steps
            .iter()
            .any(|step| step.head && step.action == Action::Create);
        let is_settled = self
            .cluster
            .config()
            .json()
            .to_string()
            .replace('-', "_")
            .to_lowercase()
            .contains("usage_stats");
        if is_new && self.desired.expects_ray && !is_settled && !self.usage_stats_are_off() {
            self.cluster
                .reporter
                .note("Ray reports usage statistics to its makers, unless you pass `--disable-usage-stats`");
        }
    }

    /// The variables that Ray gives to start commands.
    pub(crate) fn start_env(
        &self,
        step: &Step,
        recipe: &Recipe,
        host: Option<&Host>,
        join_info: Option<&JoinInfo>,
    ) -> Variables {
        let mut resources = recipe.resources.clone();
        resources.extend(host.map(|host| host.resources.clone()).unwrap_or_default());
        let mode = if self.cluster.config().uses_token() {
            "token"
        } else {
            "disabled"
        };
        let mut env = vec![
            ("RAY_NODE_TYPE_NAME", step.node_type.clone()),
            ("RAY_AUTH_MODE", mode.into()),
        ];
        env.extend(join_info.iter().flat_map(|join_info| {
            [
                ("RAY_HEAD_IP", join_info.ip.clone()),
                ("RAY_GCS_PORT", join_info.port.to_string()),
            ]
        }));
        env.extend(
            (!resources.is_empty())
                .then(|| ("RAY_OVERRIDE_RESOURCES", json!(resources).to_string())),
        );
        env.extend(
            (!recipe.labels.is_empty())
                .then(|| ("RAY_OVERRIDE_LABELS", json!(recipe.labels).to_string())),
        );
        if step.head {
            // In a terminal, Ray would wait ten seconds for an answer about usage reports.
            env.extend([
                ("RAY_enable_autoscaler_v2", "1".into()),
                ("RAY_USAGE_STATS_PROMPT_ENABLED", "0".into()),
            ]);
            // The GCS learns of waiting work this often, and by default only once a second.
            let period = if self.desired.max_workers > 200 {
                "500"
            } else {
                "100"
            };
            env.push((
                "RAY_gcs_pull_resource_loads_period_milliseconds",
                period.into(),
            ));
            env.extend(
                self.usage_stats_are_off()
                    .then(|| ("RAY_USAGE_STATS_ENABLED", "0".into())),
            );
        }
        env.into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .chain(host.map(|host| host.start_env.clone()).unwrap_or_default())
            .collect()
    }
}
