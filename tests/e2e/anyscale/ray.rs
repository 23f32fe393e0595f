//! Real Ray behind the stand-in.

use raylift_rig::{Anyscale, Need, test};
use serde_json::json;

use super::{actions, start, up};

#[test]
fn jobs_commands_and_the_dashboard_work() {
    test(
        &[Need::Full, Need::Namespaces, Need::Ray, Anyscale::NEED],
        || {
            let (anyscale, user) = start();
            anyscale.set(json!({"real_ray": true}));
            up(
                &user,
                json!({"environment": "base", "compute": "large"}),
                "",
            )
            .ok()
            .says("ready with 2 nodes");
            user.write(
                "work/count.py",
                "import ray, sys; ray.init(); print(len(ray.nodes()), 'nodes', sys.argv[1:])",
            );
            user.run("job submit c --working-dir work -v -- python count.py")
                .ok()
                .says("2 nodes []")
                .never_says("cluster-token");
            assert_eq!(
                user.run_args(&[
                    "exec",
                    "c",
                    "echo \"it's $((1 + 1))\"\nprintf '%s' 'a\\n'; exit 7"
                ])
                .exits(7)
                .stdout,
                "it's 2\na\\n"
            );
            user.run_args(&["submit", "c", "work/count.py", "a b"])
                .ok()
                .says("2 nodes ['a b']");

            let mut relay = user.spawn("dashboard c -p 0 --json");
            let mut documents =
                serde_json::Deserializer::from_reader(relay.stdout.take().unwrap()).into_iter();
            let document: serde_json::Value = documents.next().unwrap().unwrap();
            let url = document["dashboard"].as_str().unwrap();
            // Ray's own client follows the log over a WebSocket.
            user.sh(&format!(
                "RAY_AUTH_MODE=disabled ray job submit --address {url} -- expr 271000 + 828"
            ))
            .ok()
            .says("271828");
            let status = |path: &str, headers: &str| {
                let ask = format!(
                    "c = http.client.HTTPConnection('{}'); c.request('GET', '{path}', headers={headers})",
                    &url[7..]
                );
                user.sh(&format!(
                    "python -c \"import http.client; {ask}; print(c.getresponse().status)\""
                ))
                .ok()
                .stdout
            };
            assert_eq!(status("/api/version", "{}"), "200\n");
            for (path, headers) in [
                ("/%2e%2e/x", "{}"),
                ("/", "{'Host': 'a.example'}"),
                ("/", "{'Origin': 'http://a.example'}"),
            ] {
                assert_eq!(status(path, headers), "403\n");
            }
            relay.kill().and_then(|()| relay.wait()).unwrap();
            user.run("run c.yaml -y -- true")
                .exits(1)
                .says("exists, and `run` would remove it");
        },
    );
}

#[test]
fn run_makes_a_cluster_for_one_job() {
    test(
        &[Need::Full, Need::Namespaces, Need::Ray, Anyscale::NEED],
        || {
            let (anyscale, user) = start();
            anyscale.set(json!({"real_ray": true}));
            user.run_args(&["run", "c.yaml", "-y", "--", "exit 3"])
                .exits(3)
                .says("is removed");
            assert_eq!(actions(&anyscale), "create start terminate delete");
        },
    );
}
