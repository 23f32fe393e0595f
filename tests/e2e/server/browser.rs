//! The dashboard, in Chromium.

use raylift_rig::{Need, Outcome, checkout, test};
use serde_json::json;

use super::{customer, policy, start};
use crate::fake::Cloud;

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[test]
fn the_dashboard_works_by_keyboard_and_markup_stays_text() {
    crate::component("fake");
    test(
        &[
            Need::Namespaces,
            Need::Program("chromedriver"),
            Need::Program("python3"),
        ],
        || {
            let (server, cloud) = (start(), Cloud::start());
            let lab = customer(&server, "research", json!({}), &cloud);
            let mut priced = policy(
                json!({"clusters": 5, "nodes": 20, "cpus": 256, "accelerators": 8, "hourly": 40}),
            );
            priced["prices"] = json!([{"node_config": {"gpus": 1}, "hourly": 2.9, "cpus": 12, "accelerators": 1}, {"hourly": 0.4, "cpus": 8}]);
            server.set_policy("research", &priced);
            lab.write(
                "marked.wasm",
                crate::variant("fake", &json!({"version": "1.1.0", "description": MARKUP})),
            );
            lab.run("plugin install marked.wasm --grant").ok();
            for (name, workers, gpus) in
                [("batch-embed", 5, 0), ("notebooks", 1, 0), ("train", 4, 1)]
            {
                let mut file = cloud.cluster(workers);
                file["available_node_types"]["w"]["node_config"] = json!({"gpus": gpus});
                lab.describe(&file);
                lab.run(&format!("up c.yaml -y -n {name}")).ok();
            }
            let other = customer(&server, "sales", json!({}), &cloud);
            other.run("up c.yaml -y -n train").ok();
            let viewer = lab
                .run_args(&["token", "create", MARKUP, "--role", "viewer"])
                .ok()
                .stdout;
            let logs = format!(
                "server/tenants/research/state/logs/{}",
                raylift_core::names::slug("notebooks", 60)
            );
            server.operator.write(&format!("{logs}/head.log"), MARKUP);

            let pictures = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
            let mut script = lab.program("python3");
            script
                .arg(checkout().join("tests/python/in_browser.py"))
                .args([&server.url, &lab.token, viewer.trim(), MARKUP]);
            Outcome::of(script.arg(pictures).arg(server.token())).ok();
            assert_eq!(
                (&lab.status("train")["state"], cloud.live().len()),
                (&json!("stopped"), 11)
            );
            assert_eq!(other.status("train")["state"], "absent");
        },
    );
}
