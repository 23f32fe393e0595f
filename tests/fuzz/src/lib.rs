//! What must hold for any input to raylift's own parsers. None may panic, hang or fill the memory.

use raylift_core::config::references::{Syntax, expand_secrets};
use raylift_core::config::{Config, Draft, Overrides, controller, start};
use raylift_core::digests::StepDigests;
use raylift_core::filter::Exclude;
use raylift_core::grants::{Allow, Grants};
use raylift_core::manifest::{Manifest, Permission, Servers, defaults};
use raylift_core::ship::signature::{Key, Signed};
use raylift_core::ship::{PluginLock, PluginSource, Requirement};
use raylift_core::text::neutralise;
use raylift_core::{names, yaml};
use serde_json::{Value, json};

pub type Target = (&'static str, fn(&[u8]));

/// The first inputs of each are in `seeds/NAME`.
pub const TARGETS: [Target; 4] = [
    ("yaml", any_yaml),
    ("cluster", cluster),
    ("plugin", plugin),
    ("words", words),
];

/// What is read can be written, and reads back the same.
fn any_yaml(input: &[u8]) {
    let _ = yaml::documents(input);
    if let Ok(document) = yaml::Document::parse(input) {
        let (value, limit) = (document.to_value(), yaml::MAX_BYTES);
        let written = yaml::to_string(&value);
        if written.len() <= limit {
            let again = yaml::Document::parse(written.as_bytes()).map(|again| again.to_value());
            assert_eq!(again.ok(), Some(value), "{written}");
        }
    }
    if let Ok(lock) = PluginLock::parse(input) {
        assert_eq!(PluginLock::parse(lock.to_text().as_bytes()), Ok(lock));
    }
}

fn read(file: &[u8], manifest: &Manifest, schema: Value) -> Option<Config> {
    let mut draft = Draft::parse(file, &Overrides::default(), &|name| {
        (name.len() < 4).then(|| "a 'b".into())
    })
    .ok()?;
    draft.wanted_plugin();
    draft.merge(manifest);
    if draft.check_sections(json!({}), schema).ok()? {
        draft
            .normalize(
                controller::check(draft.json(), manifest, true, false),
                &Value::Null,
            )
            .ok()?;
    }
    let report = draft.finish();
    assert_ne!(
        report.config.is_some(),
        report.diagnostics.iter().any(|found| found.is_error())
    );
    report.config
}

/// A valid file has all that a launch will ask of it, and can be stored.
fn cluster(input: &[u8]) {
    let manifest =
        Manifest::parse(b"{name: a, version: 1.0.0, reach: ssh, fill_key: all}").unwrap();
    let Some(config) = read(input, &manifest, json!({})) else {
        return;
    };
    config.ports(None, None);
    let options = &config.raylift;
    let _ = (
        options.connect_timeout(),
        options.boot_timeout(),
        options.command_timeout(),
        options.join_timeout(),
    );
    for name in config.available_node_types.keys() {
        let head = *name == config.head_node_type;
        start::without_monitor(&config.recipe(head, name).start);
        StepDigests::wanted(&config, head, name, "", &manifest);
        config.offer(name);
    }
    assert!(Config::try_from(config.json().clone()).is_ok());
}

/// A manifest, a schema, or the sections of a component.
fn plugin(input: &[u8]) {
    if let Ok(signed) = Signed::parse(input) {
        assert!(input.starts_with(signed.body));
        let _ = signed.signers();
    }
    let file = b"{provider: {type: a, url: 'https://a.test'}, available_node_types: {h: {node_config: {a: [{b: 1}]}}}}";
    if let Ok(schema) = serde_json::from_slice(input) {
        read(
            file,
            &Manifest::parse(b"{name: a, version: 1.0.0}").unwrap(),
            schema,
        );
    }
    let Ok(manifest) = Manifest::parse(input) else {
        return;
    };
    read(file, &manifest, json!({}));
    for power in Permission::requested(&manifest) {
        assert_eq!(Permission::try_from(power.to_string()).as_ref(), Ok(&power));
        assert!(power.suits(&manifest) && !power.describe(&manifest).contains(['\n', '\x1b']));
    }
    assert!(!defaults(&manifest).concat().contains(['\n', '\x1b']));
    let config = json!({"provider": {"url": "https://a.test"}});
    let grants = |allow| Grants::resolve(&manifest, &allow, &config, &Servers::new());
    for url in manifest
        .requests
        .http
        .iter()
        .map(String::as_str)
        .chain(["https://a.test"])
    {
        let _ = grants(Allow::as_requested(&manifest)).permit(url);
        assert!(grants(Allow::default()).permit(url).is_err());
    }
}

/// The short texts: sources, versions, keys, patterns, commands and names.
fn words(input: &[u8]) {
    let text = &*String::from_utf8_lossy(input);
    let clean = neutralise(text);
    assert!(
        !clean.contains(|c: char| c.is_control() && !"\n\t".contains(c))
            && neutralise(&clean) == clean
    );
    if let Ok(source) = PluginSource::parse(text) {
        assert_eq!(
            PluginSource::parse(&source.to_string()).map(|again| again.to_string()),
            Ok(source.to_string())
        );
    }
    let _ = Requirement::parse(text).map(|wanted| wanted.admits("1.2.3"));
    let _ = (
        Key::try_from(text.to_owned()),
        Permission::try_from(text.to_owned()),
        names::ClusterName::parse(text),
    );
    let slug = names::slug(text, 40);
    assert!(
        slug.len() <= 40 && slug.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'),
        "{slug}"
    );
    Exclude::parse_file(".gitignore", text)
        .iter()
        .for_each(|pattern| _ = pattern.matches("/a/b.c", false));
    let _ = expand_secrets(text, Syntax::Shell, |_| Some("a'\"$b".into()));
    start::without_monitor(&[text.to_owned()]);
    start::RayStart::find([text]).map(|start| (start.value("--port"), start.in_background()));

    let manifest =
        Manifest::parse(b"{name: a, version: 1.0.0, requests: {http: ['https://*.a.test']}}")
            .unwrap();
    if let Ok(permitted) = Grants::resolve(
        &manifest,
        &Allow::as_requested(&manifest),
        &Value::Null,
        &Servers::new(),
    )
    .permit(text)
    {
        let url = permitted.url();
        assert!(
            url.scheme() == "https"
                && url.port().is_none()
                && url.domain().is_some_and(|host| host.ends_with(".a.test"))
        );
    }
}

/// The seeds include each input that has ever broken a target.
#[test]
fn every_seed_passes() {
    for (name, check) in TARGETS {
        let seeds = std::path::Path::new(&std::env::var("CARGO_MANIFEST_DIR").unwrap())
            .join("seeds")
            .join(name);
        let seeds: Vec<_> = seeds
            .read_dir()
            .unwrap()
            .map(|seed| std::fs::read(seed.unwrap().path()).unwrap())
            .collect();
        assert!(!seeds.is_empty(), "{name}");
        seeds.iter().for_each(|seed| check(seed));
    }
}
