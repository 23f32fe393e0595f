//! A plugin's reference page.

use raylift_core::config::keys::ConfigKey;
use raylift_plugin::catalog::Inspection;

/// A plugin's text can start no link, tag or cell. What it has between backticks stays code.
fn escape(text: &str) -> String {
    let (is_balanced, mut escaped) = (
        text.matches('`').count().is_multiple_of(2) && !text.contains("``"),
        String::new(),
    );
    let mut is_code = false;
    for c in text.chars() {
        is_code ^= c == '`' && is_balanced;
        if c == '|' || (c == '`' && !is_balanced) || (!is_code && "\\<>[]*_#&".contains(c)) {
            escaped.push('\\');
        }
        escaped.push(if c == '\n' { ' ' } else { c });
    }
    escaped
}

fn code(text: &str) -> String {
    escape(&format!("`{}`", text.replace('`', "'")))
}

fn row(key: &ConfigKey) -> String {
    let default = match &key.default {
        _ if key.required => "required".into(),
        default => default.as_deref().map(code).unwrap_or_default(),
    };
    format!(
        "| {} | {} | {default} | {} |\n",
        code(&key.path),
        escape(&key.takes),
        escape(&key.description)
    )
}

pub(super) fn page(inspection: &Inspection) -> String {
    let info = &inspection.info;
    let section = |heading: &str, body: String| {
        if body.is_empty() {
            body
        } else {
            format!("\n## {heading}\n\n{body}")
        }
    };
    let keys: String = inspection.config_keys.iter().map(row).collect();
    let header = if keys.is_empty() {
        ""
    } else {
        "| Key | Takes | Default | Meaning |\n|---|---|---|---|\n"
    };
    let permissions = inspection.permissions.iter().map(|one| {
        format!(
            "- {}: {}\n",
            code(&one.permission.to_string()),
            escape(&one.description)
        )
    });
    let defaults = inspection
        .defaults
        .iter()
        .map(|line| format!("- {}\n", code(line)));
    format!(
        "# The `{0}` provider\n\n{1}\n\nThis is version {2}. A cluster file selects it with `provider: {{type: {0}}}`.\n{3}{4}{5}",
        info.name,
        escape(&info.description),
        info.version,
        section("Keys", format!("{header}{keys}")),
        section("Permissions", permissions.collect()),
        section("Defaults", defaults.collect()),
    )
}

#[test]
fn a_plugins_text_stays_text() {
    assert_eq!(
        escape("a|b <img> [x](y) `<a_b>|`"),
        r"a\|b \<img\> \[x\](y) `<a_b>\|`"
    );
    assert_eq!(escape("` <b>"), r"\` \<b\>");
}
