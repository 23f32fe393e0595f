//! Checks a value against a JSON Schema, and says what is wrong in the file's own terms.

mod size;

use std::sync::LazyLock;

use jsonschema::error::{TypeKind, ValidationErrorKind as Kind};
use jsonschema::{PatternOptions, ValidationError, Validator};
use serde_json::Value;

use super::legacy;
use crate::diagnostic::{Diagnostic, child};
use crate::text::{closest, quoted, shorten};

/// More than anyone reads, and a bound on the work that a hostile file can cause.
const MAX_PROBLEMS: usize = 200;

pub(super) static CLUSTER: LazyLock<Schema> = LazyLock::new(|| {
    let json =
        serde_json::from_str(include_str!("cluster.schema.json")).expect("the schema is JSON");
    Schema::new(json).expect("the schema is valid")
});

pub(super) struct Schema {
    pub(super) json: Value,
    validator: Validator,
}

impl Schema {
    fn new(json: Value) -> Result<Self, String> {
        // A plugin's pattern must not be able to backtrack without end.
        let options = jsonschema::options().with_pattern_options(PatternOptions::regex());
        Ok(Self {
            validator: options.build(&json).map_err(|error| error.to_string())?,
            json,
        })
    }

    /// `subject` holds all that it will be applied to.
    pub(super) fn of_plugin(json: Value, subject: &Value) -> Result<Self, String> {
        size::check(&json, subject).and_then(|()| Self::new(json))
    }

    /// `pointer` is where `value` stands in the file.
    pub(super) fn check(&self, value: &Value, pointer: &str) -> Vec<Diagnostic> {
        let errors = self.validator.iter_errors(value).take(MAX_PROBLEMS);
        let mut problems: Vec<_> = errors
            .flat_map(|error| self.explain(&error, value, pointer))
            .collect();
        problems.extend(self.near_misses(value, pointer));
        problems
    }

    /// A section that takes any key would otherwise ignore a misspelt one.
    fn near_misses(&self, value: &Value, pointer: &str) -> Vec<Diagnostic> {
        if self.json["additionalProperties"] == false {
            return Vec::new();
        }
        let known: Vec<_> = keys(&self.json["properties"]).collect();
        let warn = |key: &str| {
            let meant = closest(
                key,
                known
                    .iter()
                    .copied()
                    .filter(|known| value.get(known).is_none()),
            )?;
            Some(
                Diagnostic::warning(&child(pointer, key), format!("`{key}` is ignored"))
                    .hint(format!("did you mean `{meant}`?")),
            )
        };
        keys(value)
            .filter(|key| !known.contains(key))
            .take(MAX_PROBLEMS)
            .filter_map(warn)
            .collect()
    }

    fn explain(&self, error: &ValidationError<'_>, root: &Value, base: &str) -> Vec<Diagnostic> {
        let inner = error.instance_path().as_str();
        let pointer = format!("{base}{inner}");
        let found = root.pointer(inner).unwrap_or(&Value::Null);
        let section = || {
            error
                .schema_path()
                .as_str()
                .rsplit_once('/')
                .and_then(|(parent, _)| self.json.pointer(parent))
        };
        let unknown = |names: Vec<&str>| {
            let known: Vec<_> = section()
                .into_iter()
                .flat_map(|section| keys(&section["properties"]))
                .collect();
            names
                .into_iter()
                .take(MAX_PROBLEMS)
                .map(|key| unknown_key(&pointer, key, &known))
                .collect()
        };
        let name = describe(&pointer);
        let problem = |message: String| Diagnostic::error(&pointer, message);
        vec![match error.kind() {
            Kind::AdditionalProperties { unexpected } => {
                return unknown(unexpected.iter().map(String::as_str).collect());
            }
            Kind::FalseSchema
                if error
                    .schema_path()
                    .as_str()
                    .ends_with("/additionalProperties") =>
            {
                return unknown(keys(found).collect());
            }
            // Of the forms that a value may have, the one of its own type says most.
            Kind::AnyOf { context } if !context.is_empty() => {
                let fitting = context
                    .iter()
                    .find(|errors| !errors.iter().any(|error| is_wrong_type(error, inner)));
                let errors = fitting.unwrap_or(&context[0]).iter().take(MAX_PROBLEMS);
                return errors
                    .flat_map(|error| self.explain(error, root, base))
                    .collect();
            }
            Kind::Required { property } => problem(format!(
                "{name} needs `{}`",
                property.as_str().unwrap_or_default()
            )),
            Kind::Type { kind } => wrong_type(&pointer, kind, found),
            Kind::Minimum { limit } => problem(format!("{name} must be at least {limit}")),
            Kind::Maximum { limit } => problem(format!("{name} must be at most {limit}")),
            Kind::Enum { options } => {
                let options = options
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|option| option.as_str().map_or(option.to_string(), str::to_owned));
                problem(format!("{name} must be one of {}", quoted(options)))
            }
            // The value is left out, since it may be a credential.
            _ => problem(error.masked_with(name).to_string()),
        }]
    }
}

fn is_wrong_type(error: &ValidationError<'_>, at: &str) -> bool {
    error.instance_path().as_str() == at
        && match error.kind() {
            Kind::AnyOf { context } => context
                .iter()
                .all(|errors| errors.iter().any(|error| is_wrong_type(error, at))),
            kind => matches!(kind, Kind::Type { .. }),
        }
}

fn keys(value: &Value) -> impl Iterator<Item = &str> {
    value
        .as_object()
        .into_iter()
        .flat_map(|entries| entries.keys())
        .map(String::as_str)
}

fn describe(pointer: &str) -> String {
    let segments: Vec<_> = crate::diagnostic::segments(pointer).collect();
    match segments.as_slice() {
        [] => "the file".into(),
        [.., list, index] if index.parse::<usize>().is_ok() => {
            format!("this item of `{}`", shorten(list, 60))
        }
        [.., key] => format!("`{}`", shorten(key, 60)),
    }
}

fn unknown_key(parent: &str, key: &str, known: &[&str]) -> Diagnostic {
    let pointer = child(parent, key);
    if let Some(replacement) = legacy::replacement(key).filter(|_| parent.is_empty()) {
        return Diagnostic::error(
            &pointer,
            format!("`{key}` is not a key of today's cluster files"),
        )
        .hint(replacement);
    }
    let hint = match (closest(key, known.iter().copied()), section_of(key)) {
        (Some(meant), _) => format!("did you mean `{meant}`?"),
        (None, Some(section)) => format!("it belongs {section}"),
        (None, None) if known.is_empty() => format!("{} takes no keys here", describe(parent)),
        (None, None) if parent.is_empty() => "notes of your own can go under `metadata`".into(),
        (None, None) => format!("{} takes {}", describe(parent), quoted(known)),
    };
    Diagnostic::error(&pointer, format!("unknown key `{}`", shorten(key, 60))).hint(hint)
}

/// Where a key that is only misplaced belongs.
fn section_of(key: &str) -> Option<&'static str> {
    let sections = [
        ("", "at the top level"),
        ("/properties/auth", "under `auth`"),
        ("/properties/docker", "under `docker`"),
        ("/properties/raylift", "under `raylift`"),
        ("/properties/provider", "under `provider`"),
        (
            "/properties/available_node_types/additionalProperties",
            "in a node type, under `available_node_types`",
        ),
    ];
    let holds = |pointer: &str| {
        CLUSTER
            .json
            .pointer(pointer)
            .is_some_and(|section| section["properties"].get(key).is_some())
    };
    sections
        .into_iter()
        .find(|(pointer, _)| holds(pointer))
        .map(|(_, place)| place)
}

fn wrong_type(pointer: &str, kind: &TypeKind, found: &Value) -> Diagnostic {
    let wanted = match kind {
        TypeKind::Single(wanted) => wanted.to_string(),
        TypeKind::Multiple(wanted) => wanted
            .iter()
            .map(|one| one.to_string())
            .find(|one| one != "null")
            .unwrap_or_default(),
    };
    let words = |kind: &str| match kind {
        "string" => "text",
        "integer" => "a whole number",
        "number" => "a number",
        "boolean" => "true or false",
        "array" => "a list",
        "object" => "a mapping",
        _ => "empty",
    };
    let is = match found {
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
        Value::Null => "null",
    };
    let is_words = if wanted == "integer" && is == "number" {
        "a fraction"
    } else {
        words(is)
    };
    let problem = Diagnostic::error(
        pointer,
        format!(
            "{} must be {}, but it is {is_words}",
            describe(pointer),
            words(&wanted)
        ),
    );
    match (wanted.as_str(), is) {
        ("string", "number" | "boolean") => problem.hint("put it in quotes"),
        ("string", "object") if !pointer.ends_with("_type") => {
            problem.hint("text that holds `: ` needs quotes")
        }
        ("integer" | "number", "string")
            if found
                .as_str()
                .is_some_and(|text| text.parse::<f64>().is_ok()) =>
        {
            problem.hint("remove the quotes")
        }
        ("array", "string") => problem.hint("start each item on a line of its own with `- `"),
        _ => problem,
    }
}
