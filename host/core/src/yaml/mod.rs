//! YAML as Ray reads it (PyYAML's dialect of 1.1), with the place of every value.

mod emit;
mod parse;
mod scalar;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use indexmap::IndexMap;
use regex_lite::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::emit::to_string;
pub(crate) use self::scalar::resolve;
use crate::diagnostic::{Diagnostic, segments};
use crate::text::{MASK, neutralise, shorten};

pub const MAX_BYTES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 64;
/// Both count each use of an alias in full.
const MAX_VALUES: usize = 200_000;
const MAX_EXPANDED_BYTES: usize = 8 << 20;

/// A line and a column, from 1.
pub(crate) type Position = (usize, usize);

#[derive(Debug, Clone)]
pub(crate) struct YamlNode {
    pub(crate) content: YamlContent,
    /// Of its key, where it has one.
    pub(crate) place: Position,
}

#[derive(Debug, Clone)]
pub(crate) enum YamlContent {
    Scalar { value: Value, plain: bool },
    List(Vec<YamlNode>),
    Map(IndexMap<String, YamlNode>),
}

impl YamlNode {
    fn to_value(&self) -> Value {
        match &self.content {
            YamlContent::Scalar { value, .. } => value.clone(),
            YamlContent::List(items) => items.iter().map(Self::to_value).collect(),
            YamlContent::Map(entries) => Value::Object(
                entries
                    .iter()
                    .map(|(key, node)| (key.clone(), node.to_value()))
                    .collect(),
            ),
        }
    }
}

/// A parsed file.
#[derive(Debug)]
pub struct Document {
    text: String,
    pub(crate) root: YamlNode,
    /// What was read, but is probably a slip.
    pub warnings: Vec<Diagnostic>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self, Box<Diagnostic>> {
        let text = decode(bytes)?;
        match parse::parse(&text, false) {
            Ok((mut roots, mut warnings)) => {
                let empty = YamlNode {
                    content: YamlContent::Scalar {
                        value: Value::Null,
                        plain: true,
                    },
                    place: (1, 1),
                };
                let root = roots.pop().unwrap_or(empty);
                quote_lines(&text, &mut warnings);
                Ok(Self {
                    text,
                    root,
                    warnings,
                })
            }
            Err(mut error) => {
                quote_lines(&text, std::slice::from_mut(&mut error));
                Err(error)
            }
        }
    }

    pub fn to_value(&self) -> Value {
        self.root.to_value()
    }

    /// Returns each diagnostic the place of its value, or of the nearest one around it.
    pub fn locate(&self, diagnostics: &mut [Diagnostic]) {
        for diagnostic in diagnostics
            .iter_mut()
            .filter(|diagnostic| diagnostic.line.is_none())
        {
            let mut node = &self.root;
            for segment in segments(&diagnostic.pointer) {
                let next = match &node.content {
                    YamlContent::Map(entries) => entries.get(&segment),
                    YamlContent::List(items) => segment
                        .parse()
                        .ok()
                        .and_then(|index: usize| items.get(index)),
                    YamlContent::Scalar { .. } => None,
                };
                let Some(next) = next else { break };
                node = next;
            }
            (diagnostic.line, diagnostic.column) = (Some(node.place.0), Some(node.place.1));
        }
        quote_lines(&self.text, diagnostics);
    }
}

fn describe(found: &Diagnostic) -> String {
    let place = found
        .line
        .map(|line| format!("line {line}: "))
        .unwrap_or_default();
    let hint = found
        .hint
        .as_ref()
        .map(|hint| format!(" ({hint})"))
        .unwrap_or_default();
    format!("{place}{}{hint}", found.message)
}

/// Each document of a file that may have several. The error names the line.
pub fn documents(bytes: &[u8]) -> Result<Vec<Value>, String> {
    let (roots, _) = decode(bytes)
        .and_then(|text| parse::parse(&text, true))
        .map_err(|error| describe(&error))?;
    Ok(roots.iter().map(YamlNode::to_value).collect())
}

/// Reads a small file of raylift's own into a type. The error names the line.
pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let document = Document::parse(bytes).map_err(|error| describe(&error))?;
    let value = Some(document.to_value())
        .filter(|value| !value.is_null())
        .unwrap_or_else(|| serde_json::json!({}));
    serde_path_to_error::deserialize(value).map_err(|error| {
        let keys = error
            .path()
            .iter()
            .map(|segment| segment.to_string().trim_matches(['[', ']']).to_owned());
        let pointer = keys.fold(String::new(), |pointer, key| {
            crate::diagnostic::child(&pointer, key)
        });
        // For an unknown key or word, serde quotes that and then each that it knows.
        let said = error.inner().to_string();
        let mut words = said
            .split('`')
            .skip(1)
            .step_by(2)
            .filter(|_| said.starts_with("unknown "));
        let hint = words
            .next()
            .and_then(|typed| crate::text::closest(typed, words));
        let hint = hint.map(|meant| format!("did you mean `{meant}`?"));
        let mut found = [Diagnostic {
            hint,
            ..Diagnostic::error(&pointer, error.to_string())
        }];
        document.locate(&mut found);
        describe(&found[0])
    })
}

/// Text as people save it: UTF-8 or UTF-16, with or without a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<String, Box<Diagnostic>> {
    if bytes.len() > MAX_BYTES {
        return Err(Diagnostic::error(
            "",
            format!(
                "the file is larger than the limit of {} MiB",
                MAX_BYTES >> 20
            ),
        )
        .into());
    }
    let text = crate::text::decode_text(bytes).map_err(|line| {
        let error =
            Diagnostic::error("", "the file is not UTF-8 or UTF-16 text").hint("save it as UTF-8");
        Box::new(Diagnostic {
            line: Some(line),
            ..error
        })
    })?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// What follows a key or variable whose name suggests a secret.
static SECRET_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?i)((?:token|passw(?:or)?d|credentials?|secret\w*|api_?key|access_key|"private_key|authorization)["']?\s*(?::\s|=|:")\s*)\S.*"#;
    Regex::new(pattern).expect("the pattern is valid")
});

fn quote_lines(text: &str, diagnostics: &mut [Diagnostic]) {
    let lines: Vec<_> = text.lines().collect();
    for diagnostic in diagnostics {
        let line = diagnostic
            .line
            .and_then(|line| lines.get(line - 1))
            .map(|line| neutralise(&shorten(line, 160)));
        diagnostic.excerpt = line.map(|line| {
            SECRET_VALUE
                .replace(&line, format!("${{1}}{MASK}"))
                .into_owned()
        });
    }
}
