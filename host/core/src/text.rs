//! Making text safe to show.

use std::fmt;

/// A value that no log or error may show.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MASK)
    }
}

pub const MASK: &str = "***";

/// Hides known secrets in text.
#[derive(Default, Clone)]
pub struct Redactor {
    /// Longest first, so that a secret inside another leaves nothing of the outer one.
    needles: Vec<String>,
}

impl Redactor {
    pub fn add(&mut self, secret: &Secret) {
        // Output is read by the line, and a platform's error may quote a value as JSON.
        let json = serde_json::Value::from(secret.expose()).to_string();
        let forms = secret
            .expose()
            .lines()
            .chain([&json[1..json.len() - 1]])
            .map(str::trim);
        for form in forms.filter(|form| form.chars().any(char::is_alphanumeric)) {
            if !self.needles.iter().any(|needle| needle == form) {
                self.needles.push(form.to_owned());
            }
        }
        self.needles
            .sort_by_key(|needle| std::cmp::Reverse(needle.len()));
    }

    pub fn redact(&self, text: &str) -> String {
        self.needles
            .iter()
            .fold(text.to_owned(), |text, needle| text.replace(needle, MASK))
    }
}

/// UTF-8, or what a byte order mark names. Line endings are kept. The error is the first line that is not text.
pub fn decode_text(bytes: &[u8]) -> Result<String, usize> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (text, _, true) => Err(text
            .split(char::REPLACEMENT_CHARACTER)
            .next()
            .unwrap_or_default()
            .split('\n')
            .count()),
    }
}

/// Replaces every text in a value. Keys stay as they are.
pub fn map_texts(value: &mut serde_json::Value, change: &impl Fn(&str) -> String) {
    match value {
        serde_json::Value::String(text) => *text = change(text),
        serde_json::Value::Array(items) => {
            items.iter_mut().for_each(|item| map_texts(item, change))
        }
        serde_json::Value::Object(entries) => entries
            .values_mut()
            .for_each(|item| map_texts(item, change)),
        _ => {}
    }
}

/// Drops colour codes, and makes every other control character but newline and tab visible, so
/// that text from a plugin or a node cannot drive the terminal.
pub fn neutralise(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        if let Some(after) = skip_control_sequence(rest) {
            rest = after;
            continue;
        }
        rest = &rest[c.len_utf8()..];
        match c {
            '\n' | '\t' => clean.push(c),
            '\r' => {}
            '\0'..='\x1f' => clean.extend(char::from_u32(0x2400 + c as u32)),
            '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                clean.push('\u{fffd}')
            }
            _ => clean.push(c),
        }
    }
    clean
}

fn skip_control_sequence(text: &str) -> Option<&str> {
    let parameters = text.strip_prefix("\x1b[")?;
    let end = parameters.trim_start_matches(|c: char| c.is_ascii_digit() || ";?".contains(c));
    end.strip_prefix(|c: char| c.is_ascii_alphabetic())
}

/// At most `limit` characters of `text`, with an ellipsis where it was cut.
pub fn shorten(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The numbers with which a version starts, for comparing it with another.
pub fn version_numbers(version: &str) -> Vec<u32> {
    let number = |part: &str| {
        part.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    version.split('.').map_while(number).collect()
}

/// By the rules of Semantic Versioning. What is no version is older than any.
pub fn is_newer(one: &str, other: &str) -> bool {
    let read = |text| {
        semver::Version::parse(text)
            .ok()
            .map(|version| semver::Version {
                build: Default::default(),
                ..version
            })
    };
    read(one) > read(other)
}

/// "1 node", "2 nodes".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "512 B", "3.4 kB", "20.0 MB".
pub fn size(bytes: u64) -> String {
    let unit = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")]
        .into_iter()
        .find(|(unit, _)| bytes as f64 >= *unit);
    unit.map_or(format!("{bytes} B"), |(unit, name)| {
        format!("{:.1} {name}", bytes as f64 / unit)
    })
}

/// "45 s", "5 min", "2 h 30 min".
pub fn span(duration: std::time::Duration) -> String {
    let seconds = duration.as_secs_f64().round() as u64;
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, seconds) => format!("{seconds} s"),
        (0, minutes, 0) => format!("{minutes} min"),
        (0, minutes, seconds) => format!("{minutes} min {seconds} s"),
        (hours, 0, _) => format!("{hours} h"),
        (hours, minutes, _) => format!("{hours} h {minutes} min"),
    }
}

/// "`a`, `b`", cut short where the list is long.
pub fn quoted<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 12;
    let mut items = items.into_iter();
    let shown: Vec<_> = items
        .by_ref()
        .take(SHOWN)
        .map(|item| format!("`{item}`"))
        .collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The candidate that `typed` is most likely a slip for.
pub fn closest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = shorten(typed, 64).to_lowercase();
    let distance = |candidate: &'a str| {
        (
            strsim::damerau_levenshtein(&typed, &shorten(candidate, 64).to_lowercase()),
            candidate,
        )
    };
    let (distance, best) = candidates.into_iter().map(distance).min()?;
    (distance <= (typed.chars().count() / 3).max(1)).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_cannot_reach_the_terminal() {
        assert_eq!(
            neutralise("\x1b[1;31mred\x1b[0m\r\n\x1b]0;title\x07\u{9b}é"),
            "red\n␛]0;title␇\u{fffd}é"
        );
    }

    #[test]
    fn a_secret_is_hidden_whole_by_the_line_and_as_json() {
        let mut redactor = Redactor::default();
        for value in ["abc", "abcdef", "one\"1\ntwo2"] {
            redactor.add(&Secret::new(value));
        }
        assert_eq!(
            redactor.redact("abcdef abc two2 one\\\"1\\ntwo2"),
            "*** *** *** ***"
        );
        assert_eq!(format!("{:?}", Secret::new("abc")), "***");
    }

    #[test]
    fn only_a_near_miss_is_suggested() {
        assert_eq!(
            closest("min_worker", ["max_workers", "min_workers"]),
            Some("min_workers")
        );
        assert_eq!(closest("colour", ["max_workers", "docker"]), None);
    }

    #[test]
    fn a_release_is_newer_than_its_candidates() {
        assert!(
            is_newer("1.0.0", "1.0.0-rc.1") && is_newer("1.10.0", "1.9.0") && is_newer("0.1.0", "")
        );
        assert!(!is_newer("1.0.0+b", "1.0.0+a"));
    }
}
