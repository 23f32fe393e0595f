//! The pages of `docs/reference`, which `cargo xtask docs` writes, and the commands in the others.

mod chart;

use std::fmt::Write;
use std::path::PathBuf;

use raylift_rig::{Need, Server, User, checkout, test};
use serde_json::Value;

use crate::{source, user};

const GROUPS: [&str; 8] = [
    "runs",
    "job",
    "plugin",
    "secret",
    "operation",
    "tenant",
    "token",
    "user",
];
const MARK: &str = "<!-- Written by `cargo xtask docs`. -->";

#[track_caller]
fn is_current(path: &str, wanted: &str) {
    let path = checkout().join("docs").join(path);
    if std::env::var_os("RAYLIFT_TEST_REWRITE").is_some() {
        std::fs::write(&path, wanted).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == wanted,
        "`{}` is stale: run `cargo xtask docs`",
        path.display()
    );
}

fn command(user: &User, words: &[&str], page: &mut String) {
    let help = user.run_args(&[words, &["--help"]].concat()).ok().stdout;
    // Every command has these, so only the first shows them.
    let own = match help.split_once("\nOutput options:") {
        Some((own, rest)) if !words.is_empty() => {
            own.to_owned() + rest.find("\nExamples:").map_or("", |at| &rest[at..])
        }
        _ => help,
    };
    let lines: Vec<_> = own.trim_end().lines().map(str::trim_end).collect();
    writeln!(
        page,
        "\n## {}\n\n```text\n{}\n```",
        [&["raylift"], words].concat().join(" "),
        lines.join("\n")
    )
    .unwrap();
    let is_list = |section: &&str| match words {
        [] => section.lines().count() > 1 && !section.contains("  -") && !section.contains("  #"),
        _ => section.starts_with("Commands:"),
    };
    let listed = own.split("\n\n").filter(is_list).flat_map(str::lines);
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for name in names.filter(|name| !["", "help"].contains(name)) {
        command(user, &[words, &[name]].concat(), page);
    }
}

#[test]
fn the_reference_of_commands_is_current() {
    let (mut user, mut page) = (user(), format!("{MARK}\n# Every command and flag\n"));
    user.variables.push(("COLUMNS".into(), "110".into()));
    command(&user, &[], &mut page);
    is_current("reference/commands.md", &page);
}

/// A schema and those that it may be instead, without the one for `${env:NAME}`.
fn forms<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let inner: Vec<_> = match schema["$ref"].as_str() {
        Some("#/$defs/variable") => return Vec::new(),
        Some(place) => vec![
            root.pointer(&place[1..])
                .expect("the reference is to this schema"),
        ],
        None => ["anyOf", "oneOf"]
            .iter()
            .filter_map(|key| schema[key].as_array())
            .flatten()
            .collect(),
    };
    [schema]
        .into_iter()
        .chain(inner.into_iter().flat_map(|schema| forms(root, schema)))
        .collect()
}

fn kinds(root: &Value, schema: &Value) -> String {
    let of = |form: &Value| -> Vec<String> {
        let listed = form["enum"]
            .as_array()
            .cloned()
            .or(form.get("const").map(|only| vec![only.clone()]));
        if let Some(listed) = listed {
            return listed
                .iter()
                .filter_map(Value::as_str)
                .map(|value| format!("`{value}`"))
                .collect();
        }
        let word = |name: &Value| match name.as_str()? {
            "null" => None,
            "string" => Some("text".to_owned()),
            "object" => Some("mapping".to_owned()),
            "array" => Some(format!("list of {}", kinds(root, &form["items"]))),
            other => Some(other.to_owned()),
        };
        form["type"]
            .as_array()
            .into_iter()
            .flatten()
            .chain([&form["type"]])
            .filter_map(word)
            .collect()
    };
    let all: Vec<_> = forms(root, schema).into_iter().flat_map(of).collect();
    if all.is_empty() {
        "any".into()
    } else {
        all.join(", ")
    }
}

fn keys(root: &Value, schema: &Value, prefix: &str, rows: &mut String) {
    for form in forms(root, schema) {
        for (key, schema) in form["properties"].as_object().into_iter().flatten() {
            let words = forms(root, schema)
                .into_iter()
                .find_map(|form| form["description"].as_str());
            let words = words.unwrap_or_else(|| panic!("`{prefix}{key}` has no description"));
            let words = words.replace('\n', " ").replace('|', "\\|");
            writeln!(
                rows,
                "| `{prefix}{key}` | {} | {words} |",
                kinds(root, schema)
            )
            .unwrap();
            keys(root, schema, &format!("{prefix}{key}."), rows);
        }
        if form["additionalProperties"].is_object() {
            keys(
                root,
                &form["additionalProperties"],
                &format!("{prefix}NAME."),
                rows,
            );
        }
    }
}

#[test]
fn the_schema_and_the_reference_of_keys_are_current() {
    let printed = user().run("schema").ok();
    is_current("cluster.schema.json", &printed.stdout);
    let (root, mut page) = (
        printed.json(),
        format!("{MARK}\n# Every key of a cluster file\n"),
    );
    let providers = root["$defs"]
        .as_object()
        .unwrap()
        .iter()
        .filter_map(|(name, schema)| {
            let (provider, section) = name.split_once('.')?;
            Some((format!("`{section}` for `{provider}`"), schema))
        });
    for (title, schema) in [("For every provider".to_owned(), &root)]
        .into_iter()
        .chain(providers)
    {
        let mut rows = String::new();
        keys(&root, schema, "", &mut rows);
        let table = if rows.is_empty() {
            "It has no keys of raylift's own.\n"
        } else {
            "| Key | Value | Meaning |\n|---|---|---|\n"
        };
        write!(page, "\n## {title}\n\n{table}{rows}").unwrap();
    }
    is_current("reference/cluster-file.md", &page);
}

#[test]
fn the_reference_of_the_interface_is_current() {
    let files = [
        "worlds",
        "types",
        "provider",
        "machines",
        "managed",
        "optional",
        "node-access",
        "capabilities",
    ];
    assert_eq!(
        std::fs::read_dir(checkout().join("wit")).unwrap().count(),
        files.len()
    );
    let texts = files.map(|name| source(&format!("wit/{name}.wit")));
    let package = texts[0]
        .lines()
        .next()
        .unwrap()
        .trim_start_matches("package ")
        .trim_end_matches(';');
    let mut page = format!("{MARK}\n# `{package}`\n");
    // Each world or interface ends with a brace at the start of a line.
    for item in texts
        .iter()
        .flat_map(|text| text.split_once(";\n").unwrap().1.split_terminator("\n}\n"))
    {
        let (comment, code): (Vec<_>, Vec<_>) = item
            .trim()
            .lines()
            .partition(|line| line.starts_with("///"));
        let words: Vec<_> = comment.iter().map(|line| line[3..].trim()).collect();
        let title = code[0].trim_end_matches(" {");
        write!(
            page,
            "\n## {title}\n\n{}\n\n```wit\n{}\n}}\n```\n",
            words.join("\n"),
            code.join("\n")
        )
        .unwrap();
    }
    is_current("reference/wit.md", &page);
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let folders = ["", "guides", "concepts", "reference", "reference/providers"];
    let docs = folders
        .into_iter()
        .flat_map(|folder| std::fs::read_dir(checkout().join("docs").join(folder)).unwrap())
        .map(|entry| entry.unwrap().path());
    let all = docs.chain(
        [
            "README.md",
            "ARCHITECTURE.md",
            "CONTRIBUTING.md",
            "CHANGELOG.md",
        ]
        .map(|name| checkout().join(name)),
    );
    all.filter(|path| path.extension().is_some_and(|ending| ending == "md"))
        .map(|path| {
            let text = std::fs::read_to_string(&path).unwrap();
            (path, text)
        })
        .filter(|(_, text)| !text.starts_with(MARK))
}

pub(crate) fn blocks<'a>(text: &'a str, language: &str) -> Vec<&'a str> {
    text.split(&format!("```{language}\n"))
        .skip(1)
        .filter_map(|rest| rest.split("```").next())
        .collect()
}

#[track_caller]
fn validate(user: &User, cluster: &str) {
    user.write("c.yaml", cluster);
    user.run("validate c.yaml").ok();
}

#[test]
fn every_cluster_file_in_the_docs_is_valid() {
    let (user, mut checked) = (user(), 0);
    for (_, text) in pages() {
        for block in blocks(&text, "yaml")
            .into_iter()
            .filter(|block| block.lines().any(|line| line.starts_with("provider:")))
        {
            validate(&user, block);
            checked += 1;
        }
    }
    assert!(checked >= 5, "{checked}");
}

#[test]
fn every_part_of_a_cluster_file_in_the_docs_is_valid_within_an_example() {
    let user = user();
    let parse = |text: &str| raylift_core::yaml::from_bytes::<Value>(text.as_bytes()).unwrap();
    let parts = |page: &str| {
        let path = match page {
            "scaling" => "concepts/autoscaling".to_owned(),
            provider => format!("reference/providers/{provider}"),
        };
        let parts: Vec<_> = blocks(&source(&format!("docs/{path}.md")), "yaml")
            .into_iter()
            .map(parse)
            .collect();
        let parts = parts
            .into_iter()
            .filter(|part| part.get("apiVersion").is_none());
        let keys: Vec<_> = parts
            .flat_map(|part| part.as_object().unwrap().clone())
            .collect();
        assert!(!keys.is_empty(), "{page}");
        keys
    };
    // Each of these is `raylift`, or a key of `provider`.
    for page in ["anyscale", "kubernetes"] {
        for (key, value) in parts(page) {
            let mut cluster = parse(&source(&format!("examples/{page}.yaml")));
            // A queue takes no cluster that scales.
            cluster["available_node_types"]["worker"]["max_workers"] = 1.into();
            let takes_the_place_of = |own: &str| match key.as_str() {
                "environment" => own.ends_with("_version"),
                "compute" => own == "available_node_types" || own == "head_node_type",
                _ => false,
            };
            cluster
                .as_object_mut()
                .unwrap()
                .retain(|own, _| !takes_the_place_of(own));
            cluster["provider"]
                .as_object_mut()
                .unwrap()
                .retain(|own, _| !takes_the_place_of(own));
            match key.as_str() {
                "raylift" => cluster[&key] = value,
                _ => cluster["provider"][&key] = value,
            }
            validate(&user, &cluster.to_string());
        }
    }
    let bare =
        "{provider: {type: localhost}, head_node_type: head, available_node_types: {head: {}}}";
    for (page, base) in [("gcp", &*source("examples/gcp.yaml")), ("scaling", bare)] {
        let mut cluster = parse(base);
        for (key, value) in parts(page) {
            // Its parts do not build on each other.
            if page == "gcp" {
                cluster = parse(base);
            }
            match (cluster[&key].as_object_mut(), value) {
                (Some(own), Value::Object(more)) => own.extend(more),
                (_, value) => cluster[&key] = value,
            }
            validate(&user, &cluster.to_string());
        }
    }
}

#[test]
fn every_command_in_the_docs_has_only_flags_that_exist() {
    let (user, mut checked) = (user(), 0);
    let overview = user.run("--help").ok().stdout;
    let listed = overview
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands: Vec<_> = listed
        .filter(|word| word.starts_with(|c: char| c.is_ascii_lowercase()) && *word != "raylift")
        .collect();
    assert!(commands.contains(&"up"), "{overview}");
    for (_, text) in pages() {
        let in_blocks = blocks(&text, "sh").into_iter().flat_map(str::lines);
        let lines = in_blocks
            .chain(text.split('`'))
            .filter_map(|line| line.strip_prefix("raylift "));
        // Prose and tables leave the program's name out.
        let is_command = |span: &&str| {
            span.split_once(' ')
                .is_some_and(|(word, _)| commands.contains(&word))
        };
        for line in lines.chain(text.split('`').skip(1).step_by(2).filter(is_command)) {
            let is_own = |word: &&str| {
                !["--", "#", "&", "&&", "|", "\\"].contains(word)
                    && !word.starts_with(['<', '>', '\'', '"'])
            };
            let words: Vec<_> = line
                .lines()
                .next()
                .unwrap()
                .split_whitespace()
                .take_while(is_own)
                .collect();
            if words[0].starts_with(|c: char| c.is_ascii_lowercase()) {
                let help = user
                    .run_args(
                        &[
                            &words[..if words.len() > 1 && GROUPS.contains(&words[0]) {
                                2
                            } else {
                                1
                            }],
                            &["--help"],
                        ]
                        .concat(),
                    )
                    .ok();
                let flags = words
                    .iter()
                    .filter(|word| word.starts_with('-'))
                    .map(|flag| flag.split('=').next().unwrap());
                flags.for_each(|flag| {
                    assert!(
                        help.stdout
                            .split([' ', ',', '\n'])
                            .any(|known| known == flag),
                        "{line}"
                    )
                });
                checked += 1;
            }
        }
    }
    assert!(checked >= 50, "{checked}");
}

#[test]
fn every_command_line_in_the_docs_is_taken_as_it_stands() {
    let (user, mut checked) = (user(), 0);
    for (_, text) in pages() {
        for block in blocks(&text, "sh")
            .into_iter()
            .map(|block| block.replace("\\\n", " "))
        {
            for line in block
                .lines()
                .filter_map(|line| line.strip_prefix("raylift "))
            {
                let own = [" <", " >", " 2>", " |"]
                    .iter()
                    .fold(line.trim_end_matches(" &"), |line, mark| {
                        line.split(mark).next().unwrap()
                    });
                // A job's own command may go on for lines.
                let own = own
                    .split_once(" -- ")
                    .map_or(own.to_owned(), |(own, _)| format!("{own} -- true"));
                // The closed descriptor ends a command once its words are read, and before it acts.
                let tried = user.sh(&format!("raylift --events-fd 99 {}", own.replace('$', "")));
                assert!(
                    tried.stderr.contains("descriptor 99 is not open"),
                    "{line}\n{}",
                    tried.stderr
                );
                checked += 1;
            }
        }
    }
    assert!(checked >= 30, "{checked}");
}

#[test]
fn the_policy_in_the_docs_is_valid() {
    test(&[Need::Program("ssh-keygen")], || {
        let server = Server::start(user(), "--listen 127.0.0.1:0");
        server.operator.write(
            "policy.yaml",
            blocks(&source("docs/concepts/server.md"), "yaml")[0],
        );
        server
            .operator
            .run("tenant set research policy.yaml")
            .ok()
            .says("0 of 20");
    });
}

#[test]
fn the_settings_in_the_docs_are_valid() {
    let (user, page) = (user(), source("docs/concepts/plugins.md"));
    let settings = blocks(&page, "yaml")
        .into_iter()
        .find(|block| block.starts_with("plugins:"));
    user.write("raylift/config/settings.yaml", settings.unwrap());
    user.run("list").ok();
}

#[test]
fn every_kind_of_error_is_in_the_docs() {
    let (source, page) = (
        source("host/core/src/api/error.rs"),
        source("docs/reference/output.md").replace('_', ""),
    );
    let body = source
        .split("enum ErrorKind {")
        .nth(1)
        .unwrap()
        .split('}')
        .next()
        .unwrap();
    let kinds: Vec<_> = body
        .lines()
        .filter(|line| !line.contains("//"))
        .filter_map(|line| line.trim().strip_suffix(','))
        .collect();
    assert!(
        kinds.len() > 10
            && kinds
                .iter()
                .all(|kind| page.contains(&format!("`{}`", kind.to_lowercase())))
    );
}

#[test]
fn every_link_in_the_docs_leads_somewhere() {
    for (page, text) in pages() {
        let targets = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let slug = |heading: &str| {
                heading
                    .trim_start_matches(['#', ' '])
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(['`', ',', '.', ':', '\''], "")
            };
            let has_anchor = || {
                std::fs::read_to_string(&file)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && slug(line) == anchor)
            };
            assert!(
                file.exists() && (anchor.is_empty() || has_anchor()),
                "`{target}` in {}",
                page.display()
            );
        }
    }
}

#[test]
fn every_page_is_in_the_contents_of_the_site() {
    let (contents, docs) = (source("docs/SUMMARY.md"), checkout().join("docs"));
    for (page, _) in pages().filter(|(page, _)| !page.ends_with("SUMMARY.md")) {
        if let Ok(path) = page.strip_prefix(&docs) {
            let link = format!("]({})", path.display());
            assert!(contents.contains(&link), "{link}");
        }
    }
}
