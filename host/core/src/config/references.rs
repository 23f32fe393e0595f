//! `${env:NAME}` and `${secret:NAME}`.
//!
//! Variables are expanded when the file is read. Secrets stay references until the moment of use.
//! `$${env:NAME}` stands for the text `${env:NAME}`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use serde_json::Value;

use crate::diagnostic::{Diagnostic, child};
use crate::shell::Quoting;
use crate::text::map_texts;
use crate::yaml::{self, YamlContent, YamlNode};

static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(\$?)\$\{(env|secret):([A-Za-z_][A-Za-z0-9_.-]*)(?::-([^}]*))?\}")
        .expect("the pattern is valid")
});

/// Each may bring 64 KiB.
const MAX_SECRETS: usize = 1000;

/// Whether text is read by a shell, where a value must be quoted to stay one value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Syntax {
    Text,
    Shell,
}

/// Replaces the references of one kind. The error is a name that has no value.
fn replace(
    text: &str,
    kind: &str,
    syntax: Syntax,
    mut lookup: impl FnMut(&str) -> Option<String>,
) -> Result<String, String> {
    let (mut expanded, mut quoting, mut done) = (String::new(), Quoting::default(), 0);
    for found in REFERENCE
        .captures_iter(text)
        .filter(|found| &found[2] == kind)
    {
        let whole = found.get(0).map_or(0..0, |whole| whole.range());
        expanded += &text[done..whole.start];
        quoting.advance(&text[done..whole.start]);
        done = whole.end;
        if !found[1].is_empty() {
            expanded += &text[whole.start + 1..whole.end];
            continue;
        }
        let default = found.get(4).map(|default| default.as_str().to_owned());
        let value = lookup(&found[3])
            .filter(|value| !value.is_empty() || default.is_none())
            .or(default);
        let value = value.ok_or_else(|| found[3].to_owned())?;
        expanded += &if syntax == Syntax::Shell {
            quoting.literal(&value)
        } else {
            value
        };
        quoting.advance("x");
    }
    Ok(expanded + &text[done..])
}

/// The error is the name of a secret that is not set.
pub fn expand_secrets(
    text: &str,
    syntax: Syntax,
    lookup: impl FnMut(&str) -> Option<String>,
) -> Result<String, String> {
    replace(text, "secret", syntax, lookup)
}

pub fn expand_secrets_in(
    value: &mut Value,
    lookup: &impl Fn(&str) -> Option<String>,
) -> Result<(), String> {
    match value {
        Value::String(text) => *text = expand_secrets(text, Syntax::Text, lookup)?,
        Value::Array(items) => items
            .iter_mut()
            .try_for_each(|item| expand_secrets_in(item, lookup))?,
        Value::Object(entries) => entries
            .values_mut()
            .try_for_each(|item| expand_secrets_in(item, lookup))?,
        _ => {}
    }
    Ok(())
}

fn escape_kinds(value: &mut Value, kinds: &[&str]) {
    let escape = |found: &Captures| {
        format!(
            "{}{}",
            if kinds.contains(&&found[2]) { "$" } else { "" },
            &found[0]
        )
    };
    map_texts(value, &|text| {
        REFERENCE.replace_all(text, escape).into_owned()
    });
}

/// Makes text from elsewhere stay text when it is read as a cluster file.
pub fn escape_in(value: &mut Value) {
    escape_kinds(value, &["env", "secret"]);
}

/// The same for a config, whose variables are expanded and whose secrets are not.
pub(super) fn escape_variables_in(value: &mut Value) {
    escape_kinds(value, &["env"]);
}

/// Each reference to a secret, as its JSON Pointer and its name.
pub fn secrets_in(value: &Value, pointer: &str) -> Vec<(String, String)> {
    match value {
        Value::String(text) if text.contains("${secret:") => {
            let found = REFERENCE
                .captures_iter(text)
                .filter(|found| found[1].is_empty() && &found[2] == "secret");
            found
                .map(|found| (pointer.to_owned(), found[3].to_owned()))
                .collect()
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(index, item)| secrets_in(item, &child(pointer, index)))
            .collect(),
        Value::Object(entries) => entries
            .iter()
            .flat_map(|(key, item)| secrets_in(item, &child(pointer, key)))
            .collect(),
        _ => Vec::new(),
    }
}

pub(super) fn syntax_at(pointer: &str) -> Syntax {
    let list = pointer.rsplit('/').nth(1).unwrap_or_default();
    let opaque = pointer.starts_with("/provider/") || pointer.contains("/node_config/");
    let shell = list.ends_with("_commands")
        || list.ends_with("run_options")
        || pointer == "/auth/ssh_proxy_command";
    if shell && !opaque {
        Syntax::Shell
    } else {
        Syntax::Text
    }
}

pub(super) struct Expansion<'a> {
    pub(super) lookup: &'a dyn Fn(&str) -> Option<String>,
    pub(super) used: BTreeSet<String>,
    pub(super) problems: Vec<Diagnostic>,
    /// What variables have added so far, and the references to secrets.
    pub(super) bytes: usize,
    pub(super) secrets: usize,
}

impl Expansion<'_> {
    fn text(&mut self, text: &str, syntax: Syntax, pointer: &str) -> Option<String> {
        let before = self.secrets;
        self.secrets += text.matches("${secret:").count();
        if before <= MAX_SECRETS && self.secrets > MAX_SECRETS {
            self.problems.push(Diagnostic::error(
                pointer,
                format!("the file uses secrets more than {MAX_SECRETS} times"),
            ));
        }
        if !text.contains("${env:") || self.bytes > yaml::MAX_BYTES {
            return None;
        }
        let lookup = |name: &str| {
            self.used.insert(name.to_owned());
            let value = if self.bytes > yaml::MAX_BYTES {
                None
            } else {
                (self.lookup)(name)
            }?;
            self.bytes += value.len();
            // A variable's value is never taken for a reference.
            Some(value.replace("${secret:", "$${secret:"))
        };
        let problem = match replace(text, "env", syntax, lookup) {
            _ if self.bytes > yaml::MAX_BYTES => Diagnostic::error(
                pointer,
                format!(
                    "variables add more than the limit of {} MiB",
                    yaml::MAX_BYTES >> 20
                ),
            ),
            Ok(expanded) => return Some(expanded),
            Err(name) => Diagnostic::error(pointer, format!("the variable `{name}` is not set"))
                .hint(format!(
                    "set it, or give a default: `${{env:{name}:-VALUE}}`"
                )),
        };
        self.problems.push(problem);
        None
    }

    pub(super) fn node(&mut self, node: &mut YamlNode, pointer: &str) {
        match &mut node.content {
            YamlContent::Scalar { value, plain } => {
                let Some(text) = value.as_str() else { return };
                let syntax = syntax_at(pointer);
                let Some(expanded) = self.text(text, syntax, pointer) else {
                    return;
                };
                // An unquoted reference on its own reads as if its value were typed there.
                let alone = *plain
                    && syntax == Syntax::Text
                    && REFERENCE
                        .find(text)
                        .is_some_and(|found| found.len() == text.len());
                *value = if alone && !expanded.is_empty() && pointer != "/cluster_name" {
                    yaml::resolve(&expanded)
                } else {
                    expanded.into()
                };
            }
            YamlContent::List(items) => items
                .iter_mut()
                .enumerate()
                .for_each(|(index, item)| self.node(item, &child(pointer, index))),
            YamlContent::Map(entries) => {
                for (key, mut item) in std::mem::take(entries) {
                    let key = self
                        .text(&key, Syntax::Text, &child(pointer, &key))
                        .unwrap_or(key);
                    self.node(&mut item, &child(pointer, &key));
                    entries.insert(key, item);
                }
            }
        }
    }
}
