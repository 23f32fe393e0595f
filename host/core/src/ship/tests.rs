use super::*;

#[test]
fn a_source_is_shown_as_it_is_read_and_never_with_a_secret() {
    let digest = format!("oci://[::1]:5000/a@sha256:{}", "0".repeat(64));
    for text in [
        "a b.wasm",
        "oci://r.example/a/b-c:1.0_x",
        "oci://r:5000/a",
        &digest,
        "https://a.example/b.wasm",
    ] {
        assert_eq!(PluginSource::parse(text).unwrap().to_string(), text);
    }
    assert_eq!(
        PluginSource::parse("https://a.example/b?hunter2#x")
            .unwrap()
            .to_string(),
        "https://a.example/b?…"
    );
    for text in [
        "",
        "http://a/b",
        "https://me:hunter2@a/b",
        "oci://me:hunter2@r/a",
        "oci://r",
        "oci://r/../a",
        "oci://r/a?b",
        "oci://r:99999/a",
    ] {
        assert!(
            !PluginSource::parse(text).unwrap_err().contains("hunter2"),
            "{text}"
        );
    }
}

#[test]
fn the_newest_version_that_will_do_is_taken() {
    let all = ["latest", "1.2.0", "1.10.0", "1.2.7", "2.0.0-rc.1", "0.9.0"];
    let best = |wanted: Requirement| wanted.best(all, ToString::to_string);
    assert_eq!(best(Requirement::default()), Some("1.10.0"));
    for (typed, version) in [
        ("1.2.0", Some("1.2.0")),
        ("1.2", Some("1.2.7")),
        ("1.2.x", Some("1.2.7")),
        ("1", Some("1.10.0")),
        ("<1.2", Some("0.9.0")),
        ("2.0.0-rc.1", Some("2.0.0-rc.1")),
        ("2", None),
    ] {
        assert_eq!(best(Requirement::parse(typed).unwrap()), version, "{typed}");
    }
}

#[test]
fn a_lock_serves_several_files_and_reads_back() {
    let wanted = |version| Wanted {
        name: Some("a".into()),
        source: None,
        version: Requirement::parse(version).unwrap(),
    };
    let (mut lock, digest) = (PluginLock::default(), format!("sha256:{}", "a".repeat(64)));
    for (typed, version) in [
        ("1", "1.0.0"),
        ("1.0", "1.0.0"),
        ("2", "2.0.0"),
        ("1.2", "1.2.0"),
        ("1", "1.1.0"),
    ] {
        lock.set(&wanted(typed), Pin::new(&wanted(typed), version, &digest));
    }
    let text = lock.to_text();
    assert_eq!(
        PluginLock::parse(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap(),
        lock
    );
    let pinned =
        ["1.0", "1", "2"].map(|typed| lock.find(&wanted(typed)).map(|pin| pin.version.as_str()));
    assert_eq!(pinned, [Some("1.0.0"), Some("1.1.0"), Some("2.0.0")]);
    assert!(
        lock.find(&Wanted {
            source: PluginSource::parse("a.wasm").ok(),
            ..wanted("1")
        })
        .is_none()
    );
    assert!(
        PluginLock::parse(b"format: 2\nmore: 1")
            .unwrap_err()
            .contains("newer raylift")
    );
    assert!(
        PluginLock::parse(text.replace("sha256:a", "sha256:/").as_bytes())
            .unwrap_err()
            .contains("entry 1")
    );
}
