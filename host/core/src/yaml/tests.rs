use serde_json::json;

use super::*;

fn value(yaml: &str) -> Value {
    Document::parse(yaml.as_bytes()).unwrap().to_value()
}

#[track_caller]
fn refused(yaml: &[u8], line: Option<usize>, message: &str) {
    let error = Document::parse(yaml).unwrap_err();
    assert!(error.message.contains(message), "{error:?}");
    assert_eq!(error.line, line, "{error:?}");
}

#[test]
fn scalars_have_pyyamls_types() {
    assert_eq!(
        value("[yes, Off, y, tRUE, ~, '1']"),
        json!([true, false, "y", "tRUE", null, "1"])
    );
    assert_eq!(
        value("[010, 0o7, 0x1f, -0b11, 1_0, 1:30, 08, 0]"),
        json!([8, "0o7", 31, -3, 10, 90, "08", 0])
    );
    assert_eq!(
        value("[1e3, 1.0e3, 1.0e+3, .5, -.5, 1., 1:30.5]"),
        json!(["1e3", "1.0e3", 1000.0, 0.5, "-.5", 1.0, 90.5])
    );
    assert_eq!(
        value("[10.0.0.1, 2020-01-02, !!str 5]"),
        json!(["10.0.0.1", "2020-01-02", "5"])
    );
}

#[test]
fn own_keys_beat_merged_ones_and_the_last_repeat_wins() {
    let document = Document::parse(
        b"a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n  y: 0\n  <<: [*a, *b]\n  y: 3",
    )
    .unwrap();
    assert_eq!(document.to_value()["c"], json!({"x": 1, "y": 3, "z": 2}));
    assert_eq!(document.warnings[0].line, Some(6));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "a: |\n  é\n  日本\nb: 1\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        windows.as_bytes(),
        &utf16,
        clean.replace('\n', "\r").as_bytes(),
        format!("---\n{clean}---\n").as_bytes(),
    ] {
        assert_eq!(
            Document::parse(saved).unwrap().to_value(),
            json!({"a": "é\n日本\n", "b": 1})
        );
    }
}

#[test]
fn bad_input_is_refused_with_its_line() {
    refused(b"a: 1\nb: caf\xe9\n", Some(2), "not UTF-8");
    refused(b"a:\n\tb: 1\n", Some(2), "invalid YAML");
    refused(b"a: 1\nb: [1, 2\n", Some(2), "invalid YAML");
    refused(b"a: 1\n---\nb: 2\n", Some(3), "second YAML document");
    refused(b"a: &x [*x]", Some(1), "no anchor");
    refused(b"a: 1\nb: \x1b", Some(2), "U+001B");
}

#[test]
fn what_pasting_leaves_behind_is_named() {
    for (yaml, hint) in [
        ("a:\u{a0}1\nb: 2", "no-break space"),
        ("```yaml\na: 1\n```", "fence"),
        ("a:\n\tb: 1", "tabs"),
    ] {
        assert!(
            Document::parse(yaml.as_bytes())
                .unwrap_err()
                .hint
                .unwrap()
                .contains(hint),
            "{yaml}"
        );
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    refused(&vec![b'#'; MAX_BYTES + 1], None, "limit of 1 MiB");
    refused("[".repeat(100_000).as_bytes(), Some(1), "nested deeper");
    let chain = |levels: usize, uses: usize| {
        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(uses));
        format!("a0: &a0 x\n{}", (1..levels).map(level).collect::<String>())
    };
    refused(chain(30, 9).as_bytes(), Some(7), "aliases expanded");
    refused(chain(100, 1).as_bytes(), Some(65), "nested deeper");
}

#[test]
fn an_excerpt_hides_what_looks_secret() {
    let excerpt = |yaml: &str| {
        Document::parse(yaml.as_bytes())
            .unwrap_err()
            .excerpt
            .unwrap()
    };
    assert_eq!(excerpt("api_token: abc: def"), "api_token: ***");
    assert_eq!(
        excerpt("a: export HF_TOKEN=abc: x"),
        "a: export HF_TOKEN=***"
    );
    assert_eq!(excerpt("a: ${secret:X}: y"), "a: ${secret:X}: y");
}

#[test]
fn no_edit_of_a_file_panics() {
    let sample = "a: &x {b: [1, 'c', \"d\\n\"], é: ~}\nf: |+\n  g\n? h\n: >-\n  i\nj:\n- *x\n- !!str k # l\n";
    let pieces: Vec<char> = "[]{}:,-?&*!|>'\"%@#\\ \t\n0é\u{85}\u{2028}\u{feff}ux"
        .chars()
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut read = 0;
    for _ in 0..20_000 {
        let mut text: Vec<char> = sample.chars().collect();
        text.truncate(random.usize(1..2 * text.len()));
        for _ in 0..random.usize(0..4) {
            let at = random.usize(..text.len());
            text[at] = pieces[random.usize(..pieces.len())];
        }
        let text: String = text.into_iter().collect();
        let outcome = std::panic::catch_unwind(|| Document::parse(text.as_bytes()).is_ok());
        read += usize::from(outcome.unwrap_or_else(|_| panic!("panicked on {text:?}")));
    }
    assert!(read > 1000, "the edits should leave many files valid");
}
