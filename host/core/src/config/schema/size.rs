//! A bound on the work that a plugin's schema can cause, since it is applied outside the sandbox.

use serde_json::Value;

const MAX_VALUES: usize = 100_000;
/// Its values, times the bytes that it checks.
const MAX_WORK: usize = 1 << 30;
const MAX_DEPTH: usize = 100;
/// With these, a reference may mean something other than the place that it names.
const REBASING: [&str; 3] = ["$id", "$dynamicRef", "$recursiveRef"];

/// Counts each `$ref` as all that it names, so a schema that refers to itself is too deep.
pub(super) fn check(schema: &Value, subject: &Value) -> Result<(), String> {
    let mut seen = 0;
    walk(schema, schema, 0, &mut seen)?;
    let fits = seen.saturating_mul(subject.to_string().len()) <= MAX_WORK;
    fits.then_some(())
        .ok_or_else(|| format!("its {seen} values are too many for a file of this size"))
}

fn walk(root: &Value, value: &Value, depth: usize, seen: &mut usize) -> Result<(), String> {
    *seen += 1;
    if depth > MAX_DEPTH {
        return Err(format!(
            "it refers to itself, or nests more than {MAX_DEPTH} deep"
        ));
    } else if *seen > MAX_VALUES {
        return Err(format!(
            "with its references written out, it has more than {MAX_VALUES} values"
        ));
    }
    for (key, inner) in value.as_object().into_iter().flatten() {
        let inner = match (key.as_str(), inner.as_str()) {
            ("$ref", Some(reference)) => {
                let named = reference
                    .strip_prefix('#')
                    .filter(|pointer| !pointer.contains('%'));
                named
                    .and_then(|pointer| root.pointer(pointer))
                    .ok_or("a `$ref` must be `#/` and a place in the same schema")?
            }
            ("$id", _) if depth == 0 => inner,
            (key, Some(_))
                if REBASING.contains(&key) || (key == "id" && depth > 0 && is_draft_4(root)) =>
            {
                return Err(format!("it may not use `{key}`"));
            }
            _ => inner,
        };
        walk(root, inner, depth + 1, seen)?;
    }
    value
        .as_array()
        .into_iter()
        .flatten()
        .try_for_each(|item| walk(root, item, depth + 1, seen))
}

fn is_draft_4(schema: &Value) -> bool {
    schema["$schema"]
        .as_str()
        .is_some_and(|draft| draft.contains("draft-04"))
}
