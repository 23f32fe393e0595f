use raylift_sdk::http::Response;
use raylift_sdk::testing::FakeHost;
use raylift_sdk::{ErrorKind, MachineState, Machines, Provider};
use serde_json::{Value, json};

use crate::Aws;
use crate::instance::{read_slots, write_slots};
use crate::prepare::Identity;
use crate::quota::Quota;

fn file(provider: &Value, node: &Value) -> Value {
    let mut section = json!({"region": "us-west-2"});
    section
        .as_object_mut()
        .unwrap()
        .extend(provider.as_object().unwrap().clone());
    json!({"provider": section, "head_node_type": "a", "available_node_types": {"a": {"node_config": node}}})
}

fn expect(host: &FakeHost, service: &str, status: u16, body: &str) {
    let response = Response {
        status,
        headers: Vec::new(),
        body: body.into(),
    };
    host.expect_response("POST", &format!("aws://{service}/us-west-2"), Ok(response));
}

type TagList<'a> = &'a [(&'a str, &'a str)];

/// Each instance is its id, its state, its tags beside the cluster's name, and more of its XML.
fn expect_instances(host: &FakeHost, instances: &[(&str, &str, TagList, &str)]) {
    let mut items = String::new();
    for (id, state, tags, more) in instances {
        let tags = tags.iter().chain(&[("ray-cluster-name", "test")]);
        let tags: String = tags
            .map(|(key, value)| format!("<item><key>{key}</key><value>{value}</value></item>"))
            .collect();
        items += &format!(
            "<item><instanceId>{id}</instanceId><instanceState><name>{state}</name></instanceState><tagSet>{tags}</tagSet>{more}</item>"
        );
    }
    let reply = format!(
        "<R><reservationSet><item><instancesSet>{items}</instancesSet></item></reservationSet></R>"
    );
    expect(host, "ec2", 200, &reply);
}

fn sent(host: &FakeHost) -> Vec<String> {
    let requests = host.requests.borrow();
    requests
        .iter()
        .map(|request| String::from_utf8(request.body.clone()).unwrap())
        .collect()
}

#[test]
fn slips_in_a_file_are_reported_at_their_place() {
    let check = |provider: Value, more: Value, place: &str| {
        let (host, mut node) = (FakeHost::default(), json!({"InstanceType": "m5.large"}));
        node.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        let found = Aws::normalize(&host.cluster::<Aws>(file(&provider, &node)));
        assert!(
            matches!(found.errors()[..], [path] if path.ends_with(place)),
            "{place}: {found:?}"
        );
    };
    let rule = |rule: Value| json!({"security_group": {"IpPermissions": [rule]}});
    let ranges = |range: &str| json!([{"CidrIp": range}]);
    for (provider, place) in [
        (json!({"region": "us-west-2a"}), "/region"),
        (
            json!({"availability_zone": "us-west-2a, us-east-1a"}),
            "/availability_zone",
        ),
        (
            rule(json!({"IpProtocol": "tcp", "IpRanges": ranges("10.0.0.0/8")})),
            "/IpPermissions/0",
        ),
        (
            rule(json!({"IpProtocol": -1, "IpRanges": ranges("10.0.0.1")})),
            "/IpPermissions/0",
        ),
        (rule(json!({"IpProtocol": "-1"})), "/IpPermissions/0"),
    ] {
        check(provider, json!({}), place);
    }
    let reserved =
        json!([{"ResourceType": "instance", "Tags": [{"Key": "ray-cluster-name", "Value": "x"}]}]);
    for (node, place) in [
        (json!({"InstanceType": null}), "/node_config"),
        (
            json!({"NetworkInterfaces": [{}], "SubnetIds": ["subnet-1"]}),
            "/SubnetIds",
        ),
        (json!({"SecurityGroupIds": []}), "/SecurityGroupIds"),
        (json!({"UserData": "x".repeat(20_000)}), "/UserData"),
        (
            json!({"TagSpecifications": reserved}),
            "/TagSpecifications/0",
        ),
    ] {
        check(json!({}), node, place);
    }
}

#[test]
fn an_errors_code_decides_its_kind() {
    for (status, code, kind) in [
        (500, "InsufficientInstanceCapacity", ErrorKind::NoCapacity),
        (400, "Unsupported", ErrorKind::NoCapacity),
        (503, "RequestLimitExceeded", ErrorKind::Throttled),
        (400, "VcpuLimitExceeded", ErrorKind::Quota),
        (400, "RequestExpired", ErrorKind::Denied),
        (400, "InvalidSubnetID.NotFound", ErrorKind::NotFound),
        (400, "InvalidParameterValue", ErrorKind::InvalidConfig),
        (500, "InternalError", ErrorKind::Transient),
    ] {
        let host = FakeHost::default();
        let error = format!(
            "<Response><Errors><Error><Code>{code}</Code><Message>a &lt; b</Message></Error></Errors></Response>"
        );
        expect(&host, "ec2", status, &error);
        let error = Aws::list(&host.cluster(file(&json!({}), &json!({}))), false).unwrap_err();
        assert_eq!(
            (error.kind, error.message),
            (
                kind,
                format!("`ec2:DescribeInstances` failed: a < b ({code})")
            )
        );
    }
}

#[test]
fn neither_a_strange_reply_nor_another_account_passes_for_an_empty_list() {
    let host = FakeHost::default();
    let mut cluster = host.cluster::<Aws>(file(&json!({}), &json!({})));
    cluster.data = json!({"account_id": "111"});
    expect(
        &host,
        "ec2",
        200,
        "<html><body>Please log in to the Wi-Fi</body></html>",
    );
    assert!(
        Aws::list(&cluster, false)
            .unwrap_err()
            .message
            .contains("is not EC2's")
    );
    expect_instances(&host, &[]);
    expect(
        &host,
        "sts",
        200,
        "<R><GetCallerIdentityResult><Account>222</Account></GetCallerIdentityResult></R>",
    );
    assert_eq!(
        Aws::list(&cluster, false).unwrap_err().message,
        "cluster `test` is in the AWS account 111, and you are logged in to 222"
    );
}

#[test]
fn what_ray_has_stopped_is_cached_apart_from_its_current_head() {
    let host = FakeHost::default();
    let (head, worker) = (
        [("ray-node-type", "head"), ("ray-user-node-type", "a")],
        [("ray-node-type", "worker")],
    );
    let launched = |day: u8| format!("<launchTime>2026-01-0{day}</launchTime>");
    let own = [("raylift-cluster-id", "x")];
    expect_instances(
        &host,
        &[
            ("old head", "stopped", &head, &launched(1)),
            ("head", "stopped", &head, &launched(2)),
            ("worker", "stopping", &worker, ""),
            ("stopped by `stop`", "stopped", &own, ""),
            (
                "interrupted",
                "stopped",
                &own,
                "<instanceLifecycle>spot</instanceLifecycle>",
            ),
        ],
    );
    let machines = Aws::list(&host.cluster(file(&json!({}), &json!({}))), false).unwrap();
    let cached = machines
        .iter()
        .filter(|machine| machine.extra.contains(r#""cached":true"#));
    assert_eq!(
        Vec::from_iter(cached.map(|machine| &machine.id)),
        ["old head", "worker"]
    );
    assert_eq!(machines[4].state, MachineState::Failed);
}

#[test]
fn a_persistent_request_is_cancelled_and_one_protected_instance_keeps_no_other() {
    let host = FakeHost::default();
    let request = "<spotInstanceRequestId>sir-1</spotInstanceRequestId>";
    let protected = "<R><Errors><Error><Code>OperationNotPermitted</Code></Error></Errors></R>";
    expect_instances(
        &host,
        &[
            ("i-1", "running", &[], request),
            ("i-2", "running", &[], ""),
        ],
    );
    let requests = format!(
        "<R><spotInstanceRequestSet><item>{request}<type>persistent</type></item></spotInstanceRequestSet></R>"
    );
    for (status, body) in [
        (200, &*requests),
        (200, "<R/>"),
        (400, protected),
        (200, "<R/>"),
        (400, protected),
    ] {
        expect(&host, "ec2", status, body);
    }
    let ids = ["i-1", "i-2", "i-gone"].map(String::from);
    let error = Aws::terminate(&host.cluster(file(&json!({}), &json!({}))), &ids).unwrap_err();
    assert!(error.message.contains("OperationNotPermitted"));
    assert_eq!(
        sent(&host)[2..]
            .join(" ")
            .replace("&Version=2016-11-15", ""),
        "Action=CancelSpotInstanceRequests&SpotInstanceRequestId.1=sir-1 \
         Action=TerminateInstances&InstanceId.1=i-1&InstanceId.2=i-2 \
         Action=TerminateInstances&InstanceId.1=i-1 Action=TerminateInstances&InstanceId.1=i-2"
    );
}

#[test]
fn a_cluster_name_is_no_pattern() {
    let (host, mut config) = (FakeHost::default(), file(&json!({}), &json!({})));
    config["cluster_name"] = json!("t*");
    expect_instances(&host, &[("i-1", "running", &[], "")]);
    Aws::terminate(&host.cluster(config), &["i-1".into()]).unwrap();
    assert!(sent(&host)[0].contains("=t%5C%2A&"));
}

#[test]
fn slots_are_written_as_ranges_and_read_back() {
    let slots = [1, 2, 3, 7, 9, 10];
    assert_eq!(write_slots(slots), "1-3,7,9-10");
    assert_eq!(Vec::from_iter(read_slots(&write_slots(slots))), slots);
    assert_eq!(read_slots("").count(), 0);
}

#[test]
fn a_user_keeps_one_name_from_session_to_session() {
    for (resource, user) in [
        ("user/team/Ann.Lee", "ann-lee"),
        ("assumed-role/Deploy/botocore-session-17", "deploy"),
        (
            "assumed-role/AWSReservedSSO_Lab_0a/ann@example.com",
            "ann-example-com",
        ),
        ("root", "root"),
    ] {
        let identity = Identity::from_arn(&format!("arn:aws-cn:sts::111:{resource}"));
        assert_eq!(
            [identity.partition, identity.account_id, identity.user],
            ["aws-cn", "111", user]
        );
    }
}

#[test]
fn each_instance_type_counts_against_its_own_quota() {
    for (name, market, code) in [
        ("i4i.large", "", "L-1216C47A"),
        ("inf2.xlarge", "", "L-1945791B"),
        ("t3.large", "spot", "L-34B43A08"),
        ("trn1.2xlarge", "spot", "L-6B0D517C"),
        ("g6e.xlarge", "", "L-DB2E81BA"),
    ] {
        let node = json!({"InstanceType": name, "InstanceMarketOptions": {"MarketType": market}});
        assert_eq!(Quota::of(&node).unwrap().code, code);
    }
}
