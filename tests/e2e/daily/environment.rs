//! `raylift.environment`, with the real uv and made-up packages.

use raylift_rig::{Hosts, Need, User, test};
use serde_json::json;

use super::{UV, read, start_index};
use crate::user;

#[track_caller]
fn on_all(user: &User, command: &str) -> Vec<String> {
    let ran = user
        .run_args(&["exec", "c", "-A", "--json", command])
        .ok()
        .json();
    ran["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| node["stdout"].as_str().unwrap().trim().replace('\n', ", "))
        .collect()
}

#[test]
fn versions_are_resolved_once_and_a_change_shows_in_the_plan() {
    test(&[Need::Full, Need::Hosts, Need::Ray, UV], || {
        let (hosts, mut user) = (Hosts::start_with(3, None, false), user());
        start_index(&mut user, &[]);
        let local = user
            .sh("ray --version")
            .ok()
            .stdout
            .trim()
            .rsplit(' ')
            .next()
            .unwrap()
            .to_owned();
        let published = format!("pip 1\nray {local}\nray 99.0.0\nalpha 1 beta\nbeta 1\ngamma 1\n");
        user.write("made-up", &published);
        user.write("no-uv-for", &hosts[2].ip);
        user.write("requirements.txt", "alpha  # the model\r\n");
        let mut cluster = hosts.traced_cluster("c");
        cluster["setup_commands"] = json!(["alpha >>~/trace"]);
        cluster["raylift"]["environment"] = json!({"requirements": "requirements.txt"});
        cluster["min_workers"] = json!(1);
        user.describe(&cluster);
        user.run("doctor c.yaml").ok();
        user.run("up c.yaml -y")
            .ok()
            .says("the variable `UV_DEFAULT_INDEX`")
            .says(&format!("and Ray {local}\n"))
            .never_says("copying uv");
        assert_eq!(hosts[1].take_trace(), "alpha 1 start");

        user.write("requirements.txt", "# only a comment has changed\nalpha\n");
        let requests = read(&user, "index.log");
        assert_eq!(
            (user.up(), read(&user, "index.log")),
            (String::new(), requests)
        );

        // A worker that joins later gets the same versions, and uv from this machine.
        user.write("made-up", published + "alpha 2\nbeta 2\n");
        cluster["min_workers"] = json!(2);
        user.describe(&cluster);
        user.run("up c.yaml -y").ok().says("copying uv");
        assert_eq!(
            on_all(&user, "ray; alpha; beta"),
            vec![format!("ray {local}, alpha 1, beta 1"); 3]
        );

        user.write("requirements.txt", "alpha\ngamma\n");
        user.run("up c.yaml --dry-run")
            .ok()
            .says("its Python environment changed");
        user.up();
        assert_eq!(
            on_all(
                &user,
                "alpha; gamma; ls ~/.local/share/raylift/environments | wc -l"
            ),
            ["alpha 1, gamma 1, 1"; 3]
        );

        user.write("requirements.txt", "alpha\nno-such-package\n");
        user.run("up c.yaml -y")
            .exits(1)
            .says("resolving the environment failed")
            .says("no-such-package");
        assert_eq!(on_all(&user, "gamma"), ["gamma 1"; 3]);

        user.write("app/pyproject.toml", "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['beta==2']\n");
        user.sh("cd app && install ../raylift/cache/uv/uv-* ../uv && ../uv lock")
            .ok();
        cluster["raylift"]["environment"] = json!({"requirements": "app", "ray": "99.0"});
        cluster["setup_commands"] = json!([]);
        user.describe(&cluster);
        user.up();
        assert_eq!(
            on_all(&user, "ray; beta; command -v gamma || echo gone"),
            ["ray 99.0.0, beta 2, gone"; 3]
        );

        cluster["raylift"]["environment"] = json!(false);
        user.describe(&cluster);
        user.up();
        assert_eq!(on_all(&user, "command -v ray || echo gone"), ["gone"; 3]);
        user.run("down c -y")
            .ok()
            .says("left on the hosts: ~/.local/share/raylift (Python environments");
    });
}

#[test]
fn a_package_that_does_not_match_its_hash_is_refused() {
    test(&[Need::Hosts, UV], || {
        let (hosts, mut user) = (Hosts::start_with(2, None, false), user());
        start_index(&mut user, &[]);
        user.write("made-up", "pip 1\nray 99.0.0\nalpha 1\n");
        let mut cluster = hosts.traced_cluster("c");
        cluster["raylift"]["environment"] = json!({"requirements": "requirements.txt"});
        user.describe(&cluster);
        let launch_with = |hash: &str| {
            let line = format!("alpha[default]==1 \\\n    --hash=sha256:{hash}\n");
            user.write("requirements.txt", line);
            user.run("up c.yaml -y")
        };
        let url = "http://10.88.0.1:8000/files/alpha-1-py3-none-any.whl";
        let fetch = format!("import urllib.request as r; r.urlretrieve('{url}', 'wheel')");
        let sum = user.sh(&format!("python3 -c \"{fetch}\" && sha256sum wheel"));
        launch_with(&sum.ok().stdout[..64]).ok();
        assert_eq!(on_all(&user, "alpha"), ["alpha 1"; 2]);
        launch_with(&"0".repeat(64))
            .exits(1)
            .says("Hash mismatch for `alpha");
    });
}

#[test]
fn slips_are_named_before_anything_is_made() {
    let user = user();
    let provider = "provider: {type: onprem, head_ip: 127.0.0.1}";
    for (keys, expected) in [
        ("raylift: {environment: {python: 3.10}}", "put it in quotes"),
        (
            "raylift: {environment: {ray: latest}}",
            "`ray` must be a version",
        ),
        (
            "raylift: {environment: {ray: '2.9.0'}}",
            "must be 2.40 or later",
        ),
        ("raylift: {environment: {requirements: numpy}}", "`[numpy]`"),
        (
            "raylift: {environment: {requirement: [a]}}",
            "did you mean `requirements`?",
        ),
        (
            "raylift: {environment: {}}\ndocker: {image: a, container_name: a}",
            "cannot be used with `docker`",
        ),
        (
            "raylift: {environment: {requirements: gone.txt}}",
            "gone.txt`: No such file",
        ),
    ] {
        user.write("c.yaml", format!("{provider}\n{keys}"));
        user.run("up c.yaml -y").exits(2).says(expected);
    }
    user.sh("mkdir project && cd project && touch requirements.txt && raylift init --provider onprem && raylift config cluster.yaml")
        .ok()
        .says("requirements: requirements.txt")
        .says("~/project")
        .says(".gitignore");
    user.sh("raylift init home.yaml --provider onprem && raylift config home.yaml")
        .ok()
        .never_says("~/project");
}
