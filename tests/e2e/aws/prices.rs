//! Prices from the Price List API and the spot price history.

use raylift_rig::{Aws, test};
use serde_json::json;

use super::{QUICK, make_spot, node_config, start};

fn lookups(aws: &Aws) -> usize {
    let log = aws.take_log().into_iter();
    log.filter(|call| {
        call["action"] == "GetProducts" || call["action"] == "DescribeSpotPriceHistory"
    })
    .count()
}

#[test]
fn prices_are_looked_up_once_and_an_unknown_one_blocks_only_a_cap() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(2, 1);
        make_spot(&mut cluster);
        user.describe(&cluster);
        // The head's 0.096, and the dearer of the file's two zones.
        user.run("up c.yaml --dry-run")
            .ok()
            .says("costs 0.14 an hour (US dollars, at the prices of 20");
        assert_eq!(lookups(&aws), 2);
        user.up();
        let hourly = || {
            user.status("c")["cost"]["hourly"]
                .as_f64()
                .map(|it| (it * 1000.0).round())
        };
        assert_eq!((hourly(), lookups(&aws)), (Some(136.0), 0));
        cluster["raylift"]["prices"] = json!({"vm": 1});
        user.describe(&cluster);
        user.up();
        assert_eq!(hourly(), Some(1096.0));

        cluster["cluster_name"] = json!("d");
        node_config(&mut cluster, "head")["InstanceType"] = json!("m5.2xlarge");
        user.describe(&cluster);
        user.run("up c.yaml --dry-run")
            .ok()
            .says("its cost is unknown, since there is no price for `head`");
        cluster["raylift"]["autoscaler"] = json!("head");
        cluster["raylift"]["autostop"] = json!({"action": "delete", "max_cost": 5});
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(2)
            .says("nothing could enforce `max_cost`")
            .says("AWS lists no price");
        assert_eq!(aws.made(), 2);
    });
}
