//! Writes block YAML that readers of versions 1.1 and 1.2 all take for the same value.

use serde_json::Value;

use super::resolve;

fn is_plain(text: &str) -> bool {
    // What starts otherwise may be a number or a date to some reader. `y` and `n` are booleans to Go's.
    let word =
        text.starts_with(|c: char| c.is_ascii_alphabetic() || "/_".contains(c)) && text.len() > 1;
    let amount = text.trim_end_matches(['m', 'k', 'M', 'G', 'T', 'i']);
    let quantity =
        amount.len() < text.len() && amount.parse::<u64>().is_ok() && !text.starts_with('+');
    (word || quantity)
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./:=@".contains(c))
        && !text.ends_with(':')
        && resolve(text).is_string()
}

fn text(text: &str) -> String {
    if is_plain(text) {
        return text.to_owned();
    }
    let hidden = |c: char| {
        c.is_control()
            || matches!(
                c,
                '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
            )
    };
    let escape = |c: char| {
        if hidden(c) {
            format!("\\u{:04x}", c as u32)
        } else {
            c.to_string()
        }
    };
    Value::from(text).to_string().chars().map(escape).collect()
}

/// None for what takes lines of its own.
fn inline(value: &Value) -> Option<String> {
    match value {
        Value::String(value) => Some(text(value)),
        Value::Array(items) if !items.is_empty() => None,
        Value::Object(entries) if !entries.is_empty() => None,
        // In 1.1 an exponent makes no float without a dot and a sign.
        Value::Number(number) if number.to_string().contains('e') => {
            let digits = number.as_f64().unwrap_or_default().to_string();
            Some(if digits.contains('.') {
                digits
            } else {
                digits + ".0"
            })
        }
        other => Some(other.to_string()),
    }
}

fn lines(value: &Value) -> Vec<String> {
    let item = |item: &Value| {
        let marks = std::iter::once("- ").chain(std::iter::repeat("  "));
        marks
            .zip(lines(item))
            .map(|(mark, line)| format!("{mark}{line}"))
            .collect::<Vec<_>>()
    };
    let entry = |(key, value): (&String, &Value)| match inline(value) {
        Some(value) => vec![format!("{}: {value}", text(key))],
        None => {
            let inner = lines(value).into_iter().map(|line| format!("  {line}"));
            std::iter::once(format!("{}:", text(key)))
                .chain(inner)
                .collect()
        }
    };
    match (inline(value), value) {
        (None, Value::Array(items)) => items.iter().flat_map(item).collect(),
        (None, Value::Object(entries)) => entries.iter().flat_map(entry).collect(),
        (line, _) => line.into_iter().collect(),
    }
}

pub fn to_string(value: &Value) -> String {
    lines(value).join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::yaml::documents;

    #[test]
    fn what_is_written_reads_back() {
        let texts = [
            "",
            "no",
            "y",
            "1e3",
            "0o7",
            "500m",
            "2Gi",
            "a: b",
            "a:",
            "- x",
            "#",
            "é\u{85}\u{7f}\n",
            "<<",
            "a:1",
        ];
        let keys: serde_json::Map<_, _> = texts
            .iter()
            .map(|text| (text.to_string(), json!([{"k": text}])))
            .collect();
        let value = json!({"texts": texts, "keys": keys, "rest": [[1, [2.5e-9, 1e30]], {}, [], null, true]});
        let written = super::to_string(&value);
        assert_eq!(
            documents(format!("{written}---\n---\n{written}").as_bytes()).unwrap(),
            [value.clone(), value]
        );
        assert!(
            written.contains("  - 500m\n") && written.contains("  - \"1e3\"\n"),
            "{written}"
        );
    }
}
