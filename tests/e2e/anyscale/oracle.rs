//! raylift beside Anyscale's own `PrepareClusterBlock`, for every state, edit and update flag.

use raylift_rig::{Anyscale, Dialogue, Need, test};
use serde_json::{Value, json};

use super::{actions, arrange, start, up};

const STATES: [&str; 9] = [
    "absent",
    "Terminated",
    "Terminating",
    "TerminatingErrored",
    "StartupErrored",
    "UpdatingErrored",
    "StartingUp",
    "Updating",
    "Running",
];

/// Each as its name, the keys of `provider`, and the arguments of Anyscale's client.
fn edits() -> Vec<(&'static str, Value, Value)> {
    let (contents, same) = (
        json!({"base_image": "i", "debian_packages": ["git"]}),
        json!({"base_image": "anyscale/ray:2.9.1-py38"}),
    );
    let named = json!({"name": "mine", "base_image": "i", "debian_packages": ["git"]});
    let compute = json!({"cloud_id": "cld_main", "region": "r1", "head_node_type": {"name": "h", "instance_type": "c5"}});
    let one = |name, key: &str, argument: &str, value: Value| {
        (name, json!({key: value}), json!({argument: value}))
    };
    vec![
        ("nothing", json!({}), json!({})),
        (
            "same revision",
            json!({"environment": "base:2"}),
            json!({"cluster_env_name": "base", "cluster_env_revision": 2}),
        ),
        (
            "revision",
            json!({"environment": "base:1"}),
            json!({"cluster_env_name": "base", "cluster_env_revision": 1}),
        ),
        one(
            "environment",
            "environment",
            "cluster_env_name",
            json!("base-a"),
        ),
        (
            "inline environment",
            json!({"environment": named}),
            json!({"cluster_env_name": "mine", "cluster_env_dict": contents}),
        ),
        one(
            "same inline environment",
            "environment",
            "cluster_env_dict",
            same,
        ),
        (
            "source",
            json!({"ray_source": {"pull_request": 77}}),
            json!({"build_pr": 77}),
        ),
        one(
            "same compute",
            "compute",
            "cluster_compute_name",
            json!("small"),
        ),
        one(
            "compute",
            "compute",
            "cluster_compute_name",
            json!("small:1"),
        ),
        one("inline compute", "compute", "cluster_compute_dict", compute),
        one(
            "public",
            "allow_public_internet_traffic",
            "allow_public_internet_traffic",
            json!(true),
        ),
        one(
            "autosuspend",
            "autosuspend_minutes",
            "autosuspend_timeout",
            json!(10),
        ),
        (
            "no autosuspend",
            json!({"autosuspend_minutes": "off"}),
            json!({"autosuspend_timeout": -1}),
        ),
        one("cloud", "cloud", "cloud_name", json!("other")),
    ]
}

/// Where the two are meant to differ, what raylift does, and words of that difference in docs/anyscale.md.
fn listed(state: &str, edit: &str, update: bool) -> Option<(&'static str, &'static str)> {
    let (is_same, is_autosuspend) = (
        edit == "nothing" || edit.starts_with("same"),
        edit.ends_with("autosuspend"),
    );
    let action = if update && !is_same && !is_autosuspend {
        "restart"
    } else {
        ""
    };
    match state {
        "StartingUp" | "Updating" | "Running" if edit == "cloud" => None,
        "Updating" => Some((action, "is updating is waited for")),
        "StartingUp" if action == "restart" => Some((action, "is starting is waited for")),
        "StartingUp" if is_autosuspend => Some(("", "Autosuspend")),
        "Running" if is_autosuspend && !update => Some(("", "Autosuspend")),
        "Running" if edit == "same inline environment" && update => {
            Some(("", "equal to the cluster's"))
        }
        _ => None,
    }
}

#[test]
fn both_take_the_same_action_and_leave_the_same_cluster() {
    test(
        &[
            Need::Full,
            Need::Namespaces,
            Anyscale::NEED,
            Anyscale::NEED_CLIENT,
        ],
        || {
            let (anyscale, user) = start();
            anyscale.set(json!({"build_time": 0.02, "notice_time": 0.02, "start_time": 0.02}));
            let client =
                Dialogue::start(Anyscale::client(&user).stderr(std::process::Stdio::null()));
            let page = crate::source("docs/anyscale.md").replace("\n  ", " ");
            let (mut wrong, mut differences) = (Vec::new(), 0);
            let cases = STATES.iter().flat_map(|state| {
                edits()
                    .into_iter()
                    .flat_map(move |edit| [(*state, edit.clone(), false), (*state, edit, true)])
            });
            for (state, (edit, mut provider, mut request), update) in cases {
                // Where it changes nothing, the client also looks for an inline environment by its name. One that
                // fails does not wait for a cluster that is starting.
                let may_fail = edit == "cloud" || edit == "inline environment";
                let outcome = |run: &dyn Fn()| {
                    anyscale.ask("reset", json!({}));
                    (state != "absent").then(|| arrange(&anyscale, state));
                    run();
                    let mut cluster = anyscale.state()["clusters"][0].take();
                    // The commands of a build from source are raylift's own, and so is an unnamed environment's name.
                    let unlike: &[_] = match edit {
                        "source" => &["contents"],
                        "same inline environment" => &["environment", "revision"],
                        _ => &[],
                    };
                    unlike
                        .iter()
                        .chain((actions(&anyscale).is_empty() && may_fail).then_some(&"state"))
                        .for_each(|key| drop(cluster[key].take()));
                    (actions(&anyscale), cluster)
                };
                // The client takes the versions from its own Python and Ray.
                if state == "absent" && provider["environment"].is_null() && edit != "source" {
                    (provider["python_version"], provider["ray_version"]) =
                        ("3.8".into(), "2.9.3".into());
                }
                (request["cluster_name"], request["needs_update"]) = ("c".into(), update.into());
                let theirs = outcome(&|| {
                    let error = client.say(&request);
                    assert!(error.is_null() || may_fail, "{state}, {edit}: {error}");
                });
                let ours = outcome(&|| {
                    drop(up(
                        &user,
                        provider.clone(),
                        if update { "--update" } else { "" },
                    ))
                });
                let listed = listed(state, edit, update);
                differences += usize::from(listed.is_some());
                if !listed.map_or(ours == theirs, |(action, words)| {
                    ours != theirs && ours.0 == action && page.contains(words)
                }) {
                    wrong.push(format!(
                        "{state}, {edit}, update {update}:\n  ours   {} {}\n  theirs {} {}",
                        ours.0, ours.1, theirs.0, theirs.1
                    ));
                }
            }
            assert!(wrong.is_empty(), "{}", wrong.join("\n"));
            assert_eq!((STATES.len() * edits().len() * 2, differences), (252, 40));
        },
    );
}
