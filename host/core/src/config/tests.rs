use serde_json::json;

use super::references::{Syntax, expand_secrets};
use super::*;
use crate::manifest::Manifest;

const MANIFEST: &str = "
name: acme
version: 1.0.0
requests: {credentials: {api: {hosts: [], config: provider.key}}}
defaults:
  setup_commands: [default]
  head_start_ray_commands: [ray start --head]
  worker_start_ray_commands: ['ray start --address=$RAY_HEAD_IP:6379']
";

const TYPES: &str =
    "head_node_type: h\navailable_node_types:\n  h: {}\n  w: {min_workers: 2, max_workers: 3}\n";

fn read_with(yaml: &str, overrides: &Overrides) -> Report {
    let variable = |name: &str| {
        [("N", "3"), ("ODD", "a 'b' $c"), ("REF", "${secret:X}")]
            .iter()
            .find(|pair| pair.0 == name)
            .map(|pair| pair.1.to_owned())
    };
    let yaml = if yaml.contains("provider:") {
        yaml.to_owned()
    } else {
        format!("{yaml}\nprovider: {{type: acme}}")
    };
    let mut draft = Draft::parse(yaml.as_bytes(), overrides, &variable).unwrap();
    if draft.provider_type() != Some("acme") {
        return draft.without_provider(&["acme".into()]);
    }
    draft.merge(&Manifest::parse(MANIFEST.as_bytes()).unwrap());
    let provider = json!({"properties": {"zone": {"type": "string"}, "key": {"type": "string"}}});
    draft
        .check_sections(provider, json!({"additionalProperties": false}))
        .unwrap();
    draft.finish()
}

fn config(yaml: &str) -> Config {
    let report = read_with(yaml, &Overrides::default());
    report
        .config
        .unwrap_or_else(|| panic!("{:#?}", report.diagnostics))
}

#[track_caller]
fn check(yaml: &str, expected: &[&str]) {
    let line = |found: &crate::diagnostic::Diagnostic| {
        let hint = found
            .hint
            .as_ref()
            .map(|hint| format!(" ({hint})"))
            .unwrap_or_default();
        format!("{}: {}{hint}", found.line.unwrap(), found.message)
    };
    assert_eq!(
        read_with(yaml, &Overrides::default())
            .diagnostics
            .iter()
            .map(line)
            .collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn every_problem_is_reported_at_once_in_the_order_of_the_file() {
    check(
        "cluster_name: 7\nsetup_comands: []\nssh_user: me\nhead_node_type: hed\navailable_node_types:\n  head:\n    min_workers: -1\n    resources: {CPU: 0.5}\n    node_config: {size: 1}\nprovider: {type: acme, zon: a}",
        &[
            "1: `cluster_name` must be text, but it is a number (put it in quotes)",
            "2: unknown key `setup_comands` (did you mean `setup_commands`?)",
            "3: unknown key `ssh_user` (it belongs under `auth`)",
            "4: `hed` is not one of `available_node_types` (did you mean `head`?)",
            "7: `min_workers` must be at least 0",
            "8: `CPU` must be a whole number, but it is a fraction",
            "9: unknown key `size` (`node_config` takes no keys here)",
            "10: `zon` is ignored (did you mean `zone`?)",
        ],
    );
}

#[test]
fn old_keys_are_told_what_replaces_them() {
    check(
        "initial_workers: 1\nhead_node: {}",
        &[
            "1: `initial_workers` is not a key of today's cluster files (use `min_workers` in a node type)",
            "2: the empty `head_node` has no effect (remove it)",
        ],
    );
}

#[test]
fn a_missing_provider_is_named_plainly() {
    check(
        "provider: {type: acmee}",
        &[
            "1: unknown provider `acmee` (did you mean `acme`? the installed providers are `acme`; `raylift plugin install` adds one)",
        ],
    );
    check(
        "provider: {type: azure}",
        &["1: Ray's `azure` provider is not supported yet (the installed providers are `acme`)"],
    );
    check("provider: {}", &["1: `provider` needs `type`"]);
}

#[test]
fn start_commands_that_cannot_work_get_a_warning() {
    check(
        "min_workers: 1\nhead_start_ray_commands: [ray start --head --port 7000 --block]",
        &[
            "1: the workers join port 6379, but the head listens on 7000 (use the same port in both)",
            "2: `ray start --block` never returns, so the node never becomes ready (remove `--block`)",
        ],
    );
}

#[test]
fn only_the_heads_ray_start_loses_its_monitor() {
    let commands = ["ray stop", "ulimit -c 0; /v/ray start --head"].map(String::from);
    assert_eq!(
        start::without_monitor(&commands),
        ["ray stop", "ulimit -c 0; /v/ray start --no-monitor --head"]
    );
    assert_eq!(start::without_monitor(&commands[..1]), ["ray stop"]);
}

#[test]
fn limits_default_as_in_ray() {
    let limits = |yaml: &str| {
        let config = config(yaml);
        (
            config.max_workers,
            config
                .available_node_types
                .values()
                .map(|found| (found.min_workers, found.max_workers))
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(
        limits("max_workers: 5.0\nhead_node_type: h\navailable_node_types: {h: , w: }"),
        (5, vec![(0, 0), (0, 5)])
    );
    assert_eq!(limits(TYPES), (3, vec![(0, 0), (2, 3)]));
    assert_eq!(limits("min_workers: 2"), (2, vec![(0, 0), (2, 2)]));
    check(
        &format!("max_workers: 1\n{TYPES}"),
        &[
            "1: `max_workers` is 1, but the types' `min_workers` add up to 2 (raise `max_workers` to 2, or lower a `min_workers`)",
        ],
    );
}

#[test]
fn a_flag_beats_the_file_and_says_so() {
    let report = read_with(
        TYPES,
        &Overrides {
            min_workers: Some(5),
            ..Overrides::default()
        },
    );
    assert_eq!(
        report.overridden[0],
        "using 5 for `available_node_types.w.min_workers` from the command line; the file has 2"
    );
    let worker = &report.config.unwrap().available_node_types["w"];
    assert_eq!((worker.min_workers, worker.max_workers), (5, 5));

    let report = read_with(
        TYPES,
        &Overrides {
            max_workers: Some(1),
            ..Overrides::default()
        },
    );
    let error = report
        .diagnostics
        .iter()
        .find(|found| found.is_error())
        .unwrap();
    assert!(
        error
            .message
            .starts_with("with `--max-workers`, `max_workers` is 1"),
        "{}",
        error.message
    );
}

#[test]
fn a_types_own_commands_replace_the_common_ones() {
    let config = config(
        "head_setup_commands: [h]\nhead_node_type: a\navailable_node_types: {a: {worker_setup_commands: [own]}, b: }",
    );
    assert_eq!(config.recipe(true, "a").setup, ["default", "h"]);
    assert_eq!(config.recipe(false, "a").setup, ["own"]);
    assert_eq!(config.recipe(false, "b").setup, ["default"]);
}

#[test]
fn variables_are_expanded_and_the_shells_own_are_not() {
    let config = config(
        "cluster_name: ${env:N}\nmax_workers: ${env:N}\nsetup_commands:\n- echo $N ${N} $${env:N} ${env:ODD} ${env:NONE:-d} ${secret:S}\n- ${env:REF}",
    );
    assert_eq!((config.cluster_name.as_str(), config.max_workers), ("3", 3));
    assert_eq!(
        config.head_setup_commands[0],
        r"echo $N ${N} ${env:N} 'a '\''b'\'' $c' d ${secret:S}"
    );
    assert_eq!(
        expand_secrets(&config.head_setup_commands[1], Syntax::Shell, |_| None).unwrap(),
        "'${secret:X}'"
    );
    check(
        "max_workers: ${env:NONE}",
        &["1: the variable `NONE` is not set (set it, or give a default: `${env:NONE:-VALUE}`)"],
    );
}

#[test]
fn a_value_reaches_bash_unchanged_in_any_quoting() {
    let pieces = [
        "'", "\"", "$x", "`", "\\", " ", "\n", ";", "é", "#", "(", "*", "~", "!",
    ];
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20 {
        let value: String = (0..6)
            .map(|_| pieces[random.usize(..pieces.len())])
            .chain(["."])
            .collect();
        let script = "echo ${secret:V}\necho \"it's ${secret:V}\" # don't\necho '\"${secret:V}'\necho \"$(echo ${secret:V})\"\n\
                      cat <<E\n'${secret:V}\nE\ncat <<'E'\n${secret:V}\nE\necho \\\"${secret:V}";
        let script = expand_secrets(script, Syntax::Shell, |_| Some(value.clone())).unwrap();
        let output = std::process::Command::new("bash")
            .args(["-c", &script])
            .output()
            .unwrap();
        let expected: String = ["", "it's ", "\"", "", "'", "", "\""]
            .map(|before| format!("{before}{value}\n"))
            .concat();
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            expected,
            "{script}"
        );
    }
}

#[test]
fn a_credential_in_the_file_is_in_no_config_or_excerpt() {
    let report = read_with(
        "provider: {type: acme, key: hunter2, zon: a}",
        &Overrides::default(),
    );
    assert_eq!(report.credentials["api"].expose(), "hunter2");
    assert_eq!(report.diagnostics.len(), 1);
    assert!(!format!("{report:?}").contains("hunter2"));
}

#[test]
fn prepare_can_fill_in_but_not_command() {
    let config = config(&TYPES.replace("h: {}", "h: {resources: {CPU: 1}}"));
    let prepared = config
        .prepared(
            &json!({"h": {"resources": {"CPU": 8, "GPU": 1}}}),
            &json!(null),
        )
        .unwrap();
    assert_eq!(
        json!(prepared.available_node_types["h"].resources),
        json!({"CPU": 1, "GPU": 1})
    );
    let error = |patch| config.prepared(&patch, &json!(null)).unwrap_err();
    assert_eq!(
        error(json!({"w": {"worker_setup_commands": ["x"]}})),
        "a plugin may not set `worker_setup_commands`"
    );
    assert!(error(json!({"w": {"node_config": {"a": "${secret:X}"}}})).contains("secrets"));
}

#[test]
fn references_cannot_make_a_small_file_huge() {
    let errors = |reference: &str, times| {
        let file = format!(
            "provider: {{type: a}}\nmetadata: {{a: '{}'}}",
            reference.repeat(times)
        );
        let draft = Draft::parse(file.as_bytes(), &Overrides::default(), &|_| {
            Some("x".repeat(1 << 19))
        })
        .unwrap();
        draft
            .without_provider(&[])
            .diagnostics
            .into_iter()
            .map(|found| found.message)
            .collect::<String>()
    };
    assert!(errors("${env:X}", 100_000).contains("more than the limit of 1 MiB"));
    assert!(errors("${secret:X}", 1001).contains("more than 1000 times"));
    assert!(!(errors("${env:X}", 2) + &errors("${secret:X}", 1000)).contains("more than"));
}

#[test]
fn a_providers_default_total_that_limits_a_type_gets_a_warning() {
    let warnings = |total: &str| {
        let yaml = format!("provider: {{type: acme}}\n{total}{TYPES}");
        let mut manifest = Manifest::parse(MANIFEST.as_bytes()).unwrap();
        manifest.defaults.insert("max_workers".into(), 2.into());
        let mut draft = Draft::parse(yaml.as_bytes(), &Overrides::default(), &|_| None).unwrap();
        draft.merge(&manifest);
        let found = draft.finish().diagnostics;
        found
            .iter()
            .filter(|it| it.message.contains("only 2 workers in all"))
            .count()
    };
    assert_eq!(["", "max_workers: 2\n"].map(warnings), [1, 0]);
}
