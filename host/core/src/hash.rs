//! Ray's launch hash, and raylift's own digests.

use std::fmt::Write;

use data_encoding::{BASE32HEX_NOPAD, HEXLOWER};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    HEXLOWER.encode(&Sha256::digest(bytes))
}

/// A digest that ignores the order of keys, and is short enough for any platform's tags.
///
/// Live nodes carry these, so a change to how it is made would replace or restart them.
pub fn digest(value: &Value) -> String {
    sha256_hex(python_json(value))[..20].to_owned()
}

/// The hash by which `ray up` decides whether a node matches its config. Ray hashes the text of
/// the key files, which `read_key` gives for a path.
pub fn ray_launch_hash(
    node_config: &Value,
    auth: &Value,
    read_key: impl Fn(&str) -> String,
) -> String {
    let mut auth = auth.clone();
    for key in ["ssh_private_key", "ssh_public_key"] {
        if let Some(Value::String(path)) = auth.get_mut(key) {
            *path = read_key(path);
        }
    }
    let json = python_json(&Value::Array(vec![node_config.clone(), auth]));
    BASE32HEX_NOPAD.encode(&Sha256::digest(json)).to_lowercase()
}

/// What Python's `json.dumps(value, sort_keys=True)` writes.
fn python_json(value: &Value) -> String {
    match value {
        Value::Number(number) if number.is_f64() => {
            python_float(number.as_f64().unwrap_or_default())
        }
        Value::String(text) => python_string(text),
        Value::Array(items) => format!(
            "[{}]",
            items.iter().map(python_json).collect::<Vec<_>>().join(", ")
        ),
        Value::Object(entries) => {
            let mut entries: Vec<_> = entries.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            let entry = |(key, value): (&String, &Value)| {
                format!("{}: {}", python_string(key), python_json(value))
            };
            format!(
                "{{{}}}",
                entries
                    .into_iter()
                    .map(entry)
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        }
        other => other.to_string(),
    }
}

fn python_string(text: &str) -> String {
    let mut ascii = String::with_capacity(text.len() + 2);
    for unit in Value::from(text).to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => write!(ascii, "\\u{unit:04x}").expect("writing to a string cannot fail"),
        }
    }
    ascii
}

fn python_float(number: f64) -> String {
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    match exponent.parse::<i32>().unwrap_or_default() {
        -4..16 if number.fract() == 0.0 => format!("{number}.0"),
        -4..16 => number.to_string(),
        exponent => format!("{digits}e{exponent:+03}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_is_written_as_python_writes_it() {
        let value = json!({"b": [1.0, 1e16, 0.00001, 0.0001, 1.5e300, 7], "a": "é😀\u{7f}\t/"});
        assert_eq!(
            python_json(&value),
            r#"{"a": "\u00e9\ud83d\ude00\u007f\t/", "b": [1.0, 1e+16, 1e-05, 0.0001, 1.5e+300, 7]}"#
        );
    }
}
