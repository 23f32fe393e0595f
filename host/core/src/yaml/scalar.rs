//! The types that PyYAML gives to unquoted text.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::Value;

static INTEGER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*(:[0-5]?[0-9])*)$")
        .expect("the pattern is valid")
});

// A float needs its dot, and an exponent needs its sign.
static FLOAT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(([-+]?[0-9][0-9_]*\.|\.[0-9])[0-9_]*([eE][-+][0-9]+)?|[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+\.[0-9_]*)$")
        .expect("the pattern is valid")
});

/// Dates, and numbers that JSON cannot hold, stay text.
pub(crate) fn resolve(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        _ => number(text).unwrap_or_else(|| text.into()),
    }
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let digits = text.trim_start_matches(['+', '-']).replace('_', "");
    let sign: i8 = if text.starts_with('-') { -1 } else { 1 };
    if FLOAT.is_match(text) {
        let value = digits.split(':').try_fold(0.0, |sum, part| {
            Some(sum * 60.0 + part.parse::<f64>().ok()?)
        })?;
        return serde_json::Number::from_f64(f64::from(sign) * value).map(Value::Number);
    }
    if !INTEGER.is_match(text) {
        return None;
    }
    let value = match digits.as_bytes() {
        [b'0', b'b', ..] => i128::from_str_radix(&digits[2..], 2).ok()?,
        [b'0', b'x', ..] => i128::from_str_radix(&digits[2..], 16).ok()?,
        [b'0', ..] => i128::from_str_radix(&digits, 8).ok()?,
        _ => digits.split(':').try_fold(0_i128, |sum, part| {
            sum.checked_mul(60)?.checked_add(part.parse().ok()?)
        })?,
    };
    serde_json::Number::from_i128(i128::from(sign) * value).map(Value::Number)
}
