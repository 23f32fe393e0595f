//! Prices from the Cloud Billing Catalog.

use raylift_rig::{Google, test};
use serde_json::json;

use super::{QUICK, slice, start};

#[test]
fn a_machines_price_is_that_of_its_cores_memory_and_gpus() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(0, 1);
        cluster["provider"]["endpoints"]["cloudbilling"] =
            json!(format!("{}/cloudbilling", Google::url()));
        let plan = |cluster: &serde_json::Value| {
            user.describe(cluster);
            user.run("up c.yaml --dry-run").ok()
        };
        // Each has two cores at 0.03, and 8 GiB at 0.005.
        plan(&cluster).says("costs 0.20 an hour");
        let worker = &mut cluster["available_node_types"]["vm"]["node_config"];
        worker["scheduling"] = json!({"provisioningModel": "SPOT"});
        plan(&cluster).says("costs 0.13 an hour");
        let head = &mut cluster["available_node_types"]["head"]["node_config"];
        head["guestAccelerators"] =
            json!([{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}]);
        plan(&cluster).says("costs 2.83 an hour");

        cluster["available_node_types"]["tpu"] = slice(1);
        plan(&cluster)
            .says("there is no price for `tpu`")
            .never_says("costs");
        google.set(json!({"disabled": ["cloudbilling"]}));
        cluster["available_node_types"]["tpu"]["min_workers"] = json!(2);
        user.describe(&cluster);
        user.run("up c.yaml --dry-run --no-config-cache")
            .ok()
            .says("its cost is unknown")
            .says("has not been used");
    });
}
