//! The agent, the dashboard and the alarms.

use raylift_rig::{Aws, test};
use serde_json::json;

use super::{QUICK, each, inputs, start, text, writes};

fn alarms(aws: &Aws) -> Vec<String> {
    let listed = aws.call("cloudwatch", "DescribeAlarms", json!({}));
    let alarms = listed["MetricAlarms"].as_array().unwrap().iter();
    let mut names: Vec<_> = alarms.map(|alarm| text(&alarm["AlarmName"])).collect();
    names.sort();
    names
}

#[test]
fn each_node_gets_its_agent_and_alarms_which_follow_edits_and_end_with_it() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(2, 1);
        cluster["provider"]["cloudwatch"] = json!({
            "agent": {"config": "agent.json"},
            "dashboard": {"name": "load", "config": [{"type": "text", "properties": {"markdown": "{cluster_name} in {region}"}}]},
            "alarm": {"config": "alarms.json"},
        });
        let write_alarm = |name: &str| {
            let alarm = json!({
                "AlarmName": format!("{name} {{instance_id}}"), "Namespace": "AWS/EC2", "MetricName": "CPUUtilization",
                "Statistic": "Average", "Period": 60, "EvaluationPeriods": 1, "Threshold": 90.0,
                "ComparisonOperator": "GreaterThanThreshold", "Dimensions": [{"Name": "InstanceId", "Value": "{instance_id}"}],
            });
            user.write("alarms.json", json!([alarm]).to_string());
        };
        let expected = |name: &str| {
            let mut names: Vec<_> = each(&aws, "id")
                .iter()
                .map(|id| format!("{name} {id}"))
                .collect();
            names.sort();
            names
        };
        user.describe(&cluster);
        write_alarm("busy");
        user.write("agent.json", "{\n\"metrics\": }");
        user.run("up c.yaml -y")
            .exits(2)
            .says("`provider.cloudwatch.agent.config`")
            .says("line 2");
        user.write(
            "agent.json",
            "\u{feff}{\"metrics\": {\"namespace\": \"{cluster_name}\"}}\r\n",
        );

        user.run("up c.yaml -y").ok().never_says("warning");
        assert_eq!(inputs(&aws.take_log(), "SendCommand").len(), 2);
        let stored = aws.call(
            "ssm",
            "GetParameter",
            json!({"Name": "AmazonCloudWatch-ray_agent_config_c"}),
        );
        assert_eq!(
            stored["Parameter"]["Value"],
            r#"{"metrics":{"namespace":"c"}}"#
        );
        let dashboard = aws.call(
            "cloudwatch",
            "GetDashboard",
            json!({"DashboardName": "c-load"}),
        );
        assert!(text(&dashboard["DashboardBody"]).contains("c in us-west-2"));
        assert_eq!(alarms(&aws), expected("busy"));
        assert_eq!((user.up(), writes(&aws)), (String::new(), vec![]));

        write_alarm("hot");
        user.up();
        assert_eq!(alarms(&aws), expected("hot"));
        user.sh("rm agent.json alarms.json").ok();
        user.run("down c.yaml -y")
            .ok()
            .says("still billed: the CloudWatch dashboard `c-load`")
            .says("log groups");
        assert_eq!(alarms(&aws), [""; 0]);
    });
}
