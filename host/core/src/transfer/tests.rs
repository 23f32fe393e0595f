use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::*;

/// Reads `a=1 dir/ link>target`. Parent directories are implied.
fn contents(text: &str) -> Contents {
    let mut all = Contents::new();
    for word in text.split_whitespace() {
        let (path, content) = match (word.split_once('='), word.split_once('>')) {
            (Some((path, hash)), _) => (path, Content::File(hash.into())),
            (_, Some((path, target))) => (path, Content::Link(target.into())),
            _ => (word.trim_end_matches('/'), Content::Directory),
        };
        let parents = Path::new(path)
            .ancestors()
            .skip(1)
            .filter(|parent| !parent.as_os_str().is_empty());
        all.extend(parents.map(|parent| (parent.to_owned(), Content::Directory)));
        all.insert(path.into(), content);
    }
    all
}

fn entries(contents: &Contents) -> BTreeMap<PathBuf, Entry> {
    contents
        .iter()
        .map(|(path, content)| {
            (
                path.clone(),
                Entry {
                    content: content.clone(),
                    mode: 0o644,
                },
            )
        })
        .collect()
}

fn record(text: &str) -> UploadRecord {
    let entries = entries(&contents(text))
        .into_iter()
        .map(|(path, entry)| (path, vec![entry]))
        .collect();
    UploadRecord {
        version: String::new(),
        cluster: "c".into(),
        entries,
    }
}

fn upload(
    local: &Contents,
    record: &UploadRecord,
    node: &Contents,
    downloaded: &Contents,
) -> Upload {
    let input = UploadInput {
        cluster: "c",
        local: &entries(local),
        record,
        downloaded,
        is_excluded: &|path| path.starts_with("excluded"),
        removes: true,
        overwrites: false,
    };
    // The plan gets only what it has asked to see.
    let mut seen = Contents::new();
    for (path, read) in input.paths_to_inspect() {
        let unread = |content: &Content| !read && matches!(content, Content::File(_));
        let found = node.get(path).map(|content| {
            if unread(content) {
                Content::Unread
            } else {
                content.clone()
            }
        });
        seen.extend(found.map(|content| (path.to_owned(), content)));
    }
    for root in input.repositories_to_inspect() {
        seen.extend(below(node, root).map(|(path, content)| (path.clone(), content.clone())));
    }
    input.plan(&seen)
}

fn words(label: &str, paths: &[PathBuf]) -> String {
    paths
        .iter()
        .map(|path| format!("{label}:{} ", path.display()))
        .collect()
}

#[track_caller]
fn check_upload(local: &str, uploaded: &str, node: &str, downloaded: &str, expected: &str) {
    let plan = upload(
        &contents(local),
        &record(uploaded),
        &contents(node),
        &contents(downloaded),
    );
    let all = [
        ("save", &plan.save),
        ("trash", &plan.trash),
        ("rmdir", &plan.empty_directories),
        ("send", &plan.send),
    ];
    assert_eq!(
        all.map(|(label, paths)| words(label, paths))
            .concat()
            .trim(),
        expected
    );
}

fn download(
    local: &Contents,
    record: &UploadRecord,
    node: &Contents,
    downloaded: &Contents,
) -> Download {
    DownloadInput {
        node,
        local,
        record,
        downloaded,
        respects_deletions: true,
        overwrites: false,
    }
    .plan()
}

#[track_caller]
fn check_download(local: &str, uploaded: &str, node: &str, downloaded: &str, expected: &str) {
    let plan = download(
        &contents(local),
        &record(uploaded),
        &contents(node),
        &contents(downloaded),
    );
    let skipped: Vec<_> = plan.skipped.into_iter().map(|(path, _)| path).collect();
    let all = [
        ("remove", &plan.remove),
        ("fetch", &plan.fetch),
        ("skip", &skipped),
    ];
    assert_eq!(
        all.map(|(label, paths)| words(label, paths))
            .concat()
            .trim(),
        expected
    );
}

#[test]
fn an_upload_replaces_only_what_it_put_there() {
    check_upload("a=2", "a=1", "a=1", "", "send:a");
    check_upload("a=1", "a=1", "a=node new=1", "", "");
    check_upload("a=2", "a=1", "a=node", "", "save:a send:a");
    check_upload("a=2", "", "a=node", "", "save:a send:a");
    check_upload("a=2", "a=1", "a=2", "", "");
    check_upload("a=1", "a=1", "", "", "send:a");
}

#[test]
fn a_downloaded_result_does_not_replace_a_newer_one() {
    check_upload(
        "code=2 out=old",
        "code=1",
        "code=1 out=new",
        "out=old",
        "send:code",
    );
    check_upload("a=edit", "a=1", "a=1", "a=edit", "send:a");
}

#[test]
fn a_deleted_file_is_trashed_only_if_it_is_certainly_ours() {
    check_upload("b=1", "d/a=1 b=1", "d/a=1 b=1", "", "trash:d/a rmdir:d");
    check_upload("b=1", "a=1 b=1", "a=node b=1", "", "");
    check_upload("b=1", "b=1", "a=1 b=1", "", "");
    check_upload("", "a=1", "a=1", "", "");
    check_upload("d/", "d/a=1", "d/a=1", "", "");
    check_upload("b=1", "excluded/a=1 b=1", "excluded/a=1 b=1", "", "");
    let another = UploadRecord {
        cluster: "other".into(),
        ..record("a=1 b=1")
    };
    let plan = upload(
        &contents("b=1"),
        &another,
        &contents("a=1 b=1"),
        &Contents::new(),
    );
    assert_eq!((plan.trash, plan.record), (Vec::new(), record("b=1")));
}

#[test]
fn a_change_of_kind_moves_the_old_one_to_the_trash() {
    check_upload("a/b=1", "a=1", "a=1", "", "trash:a send:a send:a/b");
    check_upload("a=1", "a/b=1", "a/b=1 a/result=1", "", "trash:a send:a");
    check_upload("a/b=1", "", "a>/scratch", "", "send:a/b");
}

#[test]
fn a_repository_is_never_merged() {
    let (first, second) = (
        ".git/HEAD=1 .git/one=1",
        ".git/HEAD=2 .git/one=1 .git/two=2",
    );
    let on_node = ".git/HEAD=3 .git/one=1 .git/three=3";
    check_upload(second, first, first, "", "send:.git/HEAD send:.git/two");
    check_upload(
        second,
        first,
        on_node,
        "",
        "save:.git trash:.git/three send:.git/HEAD send:.git/two",
    );
    check_upload(
        &format!("{first} .git/index=refreshed"),
        first,
        on_node,
        "",
        "",
    );
    check_upload(second, first, on_node, second, "");
    check_upload("a=1 .git/", "a=1 .git/", &format!("a=1 {on_node}"), "", "");
    check_upload(
        "a=1",
        &format!("a=1 {first}"),
        &format!("a=1 {on_node}"),
        "",
        "",
    );
    check_download(second, first, first, "", "skip:.git");
    check_download(second, first, on_node, "", "skip:.git");
    check_download(
        first,
        first,
        ".git/HEAD=3 .git/pack=3",
        "",
        "remove:.git/one fetch:.git/HEAD fetch:.git/pack",
    );
}

#[test]
fn a_download_keeps_what_has_changed_here() {
    check_download("a=edit", "a=1", "a=1", "", "skip:a");
    check_download("a=edit", "a=1", "a=node", "", "skip:a");
    check_download("a=mine", "", "a=node", "", "skip:a");
    check_download("a=1", "a=1", "a=node new=1", "", "fetch:a fetch:new");
    check_download("a=old", "", "a=new", "a=old", "fetch:a");
    check_download("a=from-head", "a=1", "a=1", "a=from-head", "skip:a");
    check_download("b=1", "a=1 b=1", "a=1 b=1", "", "skip:a");
    check_download("a=1", "", "a/b=1", "", "skip:a");
}

#[test]
fn a_colleagues_change_is_reverted_only_by_a_file_that_predates_it() {
    let reverted = |local: &str| {
        let input = UploadInput {
            cluster: "c",
            local: &entries(&contents(local)),
            record: &record("a=theirs b=1 added=1"),
            downloaded: &Contents::new(),
            is_excluded: &|_| false,
            removes: true,
            overwrites: false,
        };
        words("revert", &input.reverted(&record("a=1 b=1")))
    };
    assert_eq!(reverted("a=1 b=2"), "revert:a revert:added ");
    assert_eq!(reverted("a=theirs b=2 added=1"), "");
}

#[test]
fn a_record_survives_odd_names_and_a_cut_and_names_nothing_outside() {
    let mut record = record("a=1 l>x");
    record.add(
        Path::new("new\nline é"),
        Entry {
            content: Content::File("2".into()),
            mode: 0o755,
        },
    );
    record.add(
        Path::new("a"),
        Entry {
            content: Content::File("3".into()),
            mode: 0o644,
        },
    );
    assert_eq!(UploadRecord::parse(&record.to_bytes()), record);
    let damaged = [
        &record.to_bytes()[..],
        b"644 f1\0../up\x00644 f1\0/root\x00644 f1\0cut",
    ]
    .concat();
    assert_eq!(UploadRecord::parse(&damaged), record);
}

/// Random edits on both sides, between random copies. Each version is written once, so it is lost if it
/// is on neither side and not in the trash, unless someone edited or deleted it on purpose.
#[test]
fn no_sequence_of_copies_loses_a_version() {
    let paths = ["a", "b", "c", ".git/HEAD", ".git/x"].map(PathBuf::from);
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut local, mut node, mut downloaded) =
            (contents(".git/"), contents(".git/"), Contents::new());
        let (mut record, mut trash, mut wanted) = (UploadRecord::default(), Vec::new(), Vec::new());
        for step in 0..40 {
            let path = &paths[random.usize(..paths.len())];
            match random.u8(..7) {
                choice @ 0..5 => {
                    let side = if random.bool() { &mut local } else { &mut node };
                    let old = side.remove(path);
                    wanted.retain(|content| Some(content) != old.as_ref());
                    if choice > 0 {
                        side.insert(path.clone(), Content::File(step.to_string()));
                        wanted.push(Content::File(step.to_string()));
                    }
                }
                5 => {
                    let plan = upload(&local, &record, &node, &downloaded);
                    for root in plan.save.iter().chain(&plan.trash) {
                        trash.extend(below(&node, root).map(|(_, content)| content.clone()));
                    }
                    node.retain(|path, _| !plan.trash.contains(path));
                    node.extend(
                        plan.send
                            .iter()
                            .map(|path| (path.clone(), local[path].clone())),
                    );
                    record = plan.record;
                }
                _ => {
                    let plan = download(&local, &record, &node, &downloaded);
                    local.retain(|path, _| !plan.remove.contains(path));
                    for path in plan.fetch {
                        local.insert(path.clone(), node[&path].clone());
                        downloaded.insert(path.clone(), node[&path].clone());
                    }
                }
            }
            for content in &wanted {
                let mut kept = local.values().chain(node.values()).chain(&trash);
                assert!(
                    kept.any(|found| found == content),
                    "seed {seed}, step {step}: {content:?} is lost"
                );
            }
        }
    }
}
