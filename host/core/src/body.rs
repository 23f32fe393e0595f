//! Showing the body of a request or a reply, without what may be secret.

use data_encoding::BASE64;
use serde_json::Value;

use crate::text::{MASK, shorten};

const MAX_BYTES: usize = 1 << 20;
const SHOWN_CHARACTERS: usize = 4000;
/// Encoded text of this length may be a key, or a script with a token in it.
const LONG_ENCODED: usize = 40;

fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase().replace(['_', '-'], "");
    let words = [
        "token",
        "secret",
        "passw",
        "passphrase",
        "credential",
        "auth",
        "cookie",
        "private",
        "apikey",
        "accesskey",
        "userdata",
    ];
    // A `key` alone is the name of a tag.
    words
        .iter()
        .any(|word| name.contains(word) && !name.starts_with("privateip"))
        || (name.ends_with("key") && name != "key")
}

fn hide_text(text: &str, clean: &impl Fn(&str) -> String) -> String {
    let hides_secret = |bytes: Vec<u8>| {
        let is_hex = text.bytes().all(|byte| byte.is_ascii_hexdigit());
        (text.len() >= LONG_ENCODED && !is_hex)
            || String::from_utf8(bytes).is_ok_and(|inner| clean(&inner).contains(MASK))
    };
    let is_jwt = text.starts_with("eyJ") && text.matches('.').count() == 2;
    match is_jwt
        || text.contains("PRIVATE KEY")
        || BASE64.decode(text.as_bytes()).is_ok_and(hides_secret)
    {
        true => MASK.into(),
        false => clean(text),
    }
}

fn hide(value: &mut Value, clean: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = hide_text(text, clean),
        Value::Array(items) => items.iter_mut().for_each(|item| hide(item, clean)),
        Value::Object(entries) => {
            let names_secret = ["name", "key"].iter().any(|key| {
                entries
                    .get(*key)
                    .and_then(Value::as_str)
                    .is_some_and(is_secret_name)
            });
            for (name, item) in entries {
                if !item.is_null() && (is_secret_name(name) || (names_secret && name == "value")) {
                    *item = MASK.into();
                } else {
                    hide(item, clean);
                }
            }
        }
        _ => {}
    }
}

/// `clean` hides the secrets that are known. Others are found by their names, so only JSON and forms are shown.
pub fn describe(content_type: &str, body: &[u8], clean: impl Fn(&str) -> String) -> String {
    let parsed = match content_type.starts_with("application/x-www-form-urlencoded") {
        _ if body.len() > MAX_BYTES => None,
        true => Some(url::form_urlencoded::parse(body).into_owned().collect()),
        false => serde_json::from_slice(body).ok(),
    };
    let Some(mut value) = parsed else {
        return format!("{} bytes, not shown", body.len());
    };
    hide(&mut value, &clean);
    shorten(&clean(&value.to_string()), SHOWN_CHARACTERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_by_value_name_and_encoding() {
        let show = |kind, body: &str| {
            describe(kind, body.as_bytes(), |text| text.replace("hunter2", MASK))
        };
        let body = r#"{"id":"vm-1","rootPassword":"a","note":"is hunter2","blob":"aHVudGVyMg==","env":[{"name":"API_KEY","value":"b"},{"key":"zone","value":"c"}],"next_token":null}"#;
        assert_eq!(
            show("application/json", body),
            r#"{"id":"vm-1","rootPassword":"***","note":"is ***","blob":"***","env":[{"name":"API_KEY","value":"***"},{"key":"zone","value":"c"}],"next_token":null}"#
        );
        assert_eq!(
            show(
                "application/x-www-form-urlencoded",
                "a=hunter%32&UserData=x&b=1"
            ),
            r#"{"a":"***","UserData":"***","b":"1"}"#
        );
        assert_eq!(
            show("text/xml", "<keyMaterial>x</keyMaterial>"),
            "28 bytes, not shown"
        );
    }
}
