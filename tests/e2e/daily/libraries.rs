//! From hosts that have Python but no Ray to a Tune sweep and a Serve application.

use std::io::{BufRead, BufReader};

use raylift_rig::{Hosts, Need, User, ray_venv, test, until};
use serde_json::json;

use super::{UV, read, start_index};
use crate::user;

const WHEELS: &str = "RAYLIFT_TEST_LIBRARY_WHEELS";
const NEEDS: &[Need] = &[
    Need::Full,
    Need::Hosts,
    Need::Ray,
    UV,
    Need::Variable(WHEELS),
    Need::Program("curl"),
];

const SWEEP: &str = "import os
from ray import train, tune
config = getattr(tune, 'RunConfig', train.RunConfig)(name='sweep', storage_path=os.path.abspath('results'))
tuner = tune.Tuner(lambda trial: {'score': trial['x'] ** 2}, param_space={'x': tune.grid_search([2, 3])}, run_config=config)
tuner.fit().get_dataframe()[['config/x', 'score']].sort_values('score').to_csv('results/scores.csv', index=False)
";

const MODEL: &str = "from ray import serve
@serve.deployment(ray_actor_options={'num_cpus': 0.1})
def greet(request):
    return 'hello'
serve.run(greet.bind(), name='greeter')
";

fn sweep_and_serve(ray: &str) -> (Hosts, User) {
    let (hosts, mut user) = (Hosts::start_with(2, None, false), user());
    start_index(&mut user, &[WHEELS]);
    let file = format!(
        "cluster_name: c
provider: {{type: onprem, head_ip: {}, worker_ips: [{}]}}
auth: {{ssh_user: rig, ssh_private_key: {}}}
raylift: {{environment: {{{ray}requirements: ['ray[tune,serve]']}}}}
",
        hosts[0].ip,
        hosts[1].ip,
        Hosts::KEY
    );
    user.write("c.yaml", file);
    user.write("app/sweep.py", SWEEP);
    user.write("app/model.py", MODEL);
    user.up();
    user.run("job submit c --working-dir app --download results -- python sweep.py")
        .ok();
    assert_eq!(
        read(&user, "app/results/scores.csv"),
        "config/x,score\n2,4\n3,9\n"
    );

    user.run("job submit c --working-dir app -- python model.py")
        .ok();
    user.run("status c")
        .ok()
        .says("`greeter` is running at / on port 8000");
    let mut tunnel = user.spawn("tunnel c -p 9000:8000");
    let exports: Vec<_> = BufReader::new(tunnel.stdout.take().unwrap())
        .lines()
        .take(3)
        .map(Result::unwrap)
        .collect();
    until("the application answers", || {
        user.sh("curl -s 127.0.0.1:9000").stdout == "hello"
    });
    // The head's own `serve` stands in for a laptop's, with none of the head's files.
    let serve = hosts[0]
        .root("cat /home/rig/.local/state/raylift/nodes/*/environment")
        .trim()
        .replace("/home/rig", &hosts[0].home().display().to_string());
    let status = format!(
        "PYTHONPATH=$(echo {serve}/lib/*/site-packages) /usr/bin/python3 -c 'from ray.serve.scripts import cli; cli()' status"
    );
    user.sh(&format!("{}; {status}", exports.join("; ")))
        .ok()
        .says("greeter:");
    tunnel.kill().and_then(|()| tunnel.wait()).unwrap();
    user.run_args(&["job", "submit", "c", "--", r"printf 'a\377b\n'; echo after"])
        .ok()
        .says("a\u{fffd}b\nafter\n");
    (hosts, user)
}

#[test]
fn tune_and_serve_work_from_a_four_line_file() {
    test(NEEDS, || {
        let (_hosts, user) = sweep_and_serve("");
        let local = user.sh("ray --version").ok().stdout;
        user.run_args(&["exec", "c", "ray --version"])
            .ok()
            .says(&local);
    });
}

#[test]
fn tune_and_serve_work_with_the_oldest_ray() {
    test(NEEDS, || {
        let (_hosts, user) = sweep_and_serve("ray: '2.40', ");
        user.run_args(&["exec", "c", "ray --version"])
            .ok()
            .says("2.40.0");
    });
}

#[test]
fn hosts_without_ray_get_one_by_default_and_workers_get_the_heads() {
    test(NEEDS, || {
        let (hosts, mut user) = (Hosts::start(2), user());
        start_index(&mut user, &[WHEELS]);
        let venv = ray_venv().unwrap();
        // The hosts keep the Python that the test's Ray was installed with, as `python3` only.
        let python = venv.join("bin/python").canonicalize().unwrap();
        let lose_ray = format!(
            "echo 'export PATH={}:$PATH' >/etc/profile.d/rig.sh",
            python.parent().unwrap().display()
        );
        hosts[1].root(&lose_ray);
        let mut cluster = hosts.ray_cluster("c");
        cluster["min_workers"] = json!(0);
        user.describe(&cluster);
        let worker_joins = || {
            user.up();
            user.run("request-resources c --num-cpus 2").ok();
            until("the autoscaler has added the worker", || {
                user.status("c")["ray"]["alive_nodes"] == 2
            });
        };
        let whose = || {
            user.run_args(&["exec", "c", "-A", "command -v ray"])
                .ok()
                .stdout
                .matches("/environments/")
                .count()
        };
        worker_joins();
        assert_eq!(whose(), 1);
        user.run("down c -y").ok();

        hosts[0].root(&lose_ray);
        worker_joins();
        assert_eq!((whose(), user.up()), (2, String::new()));
        user.run("down c -y").ok();

        cluster["setup_commands"] = json!(["true"]);
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("ray: command not found")
            .says("raylift: {environment: {}}");
    });
}
