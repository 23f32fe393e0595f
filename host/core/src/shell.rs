//! Putting text into bash commands so that it stays text.

/// Environment variables, in the order in which they are set.
pub type Variables = Vec<(String, String)>;

/// `text` as one word.
pub fn quote(text: &str) -> String {
    let safe = |c: char| c.is_ascii_alphanumeric() || "_-./:@%+,".contains(c);
    if !text.is_empty() && text.chars().all(safe) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// A path on a node as one word, in which only a leading `~` is expanded.
pub fn quote_path(path: &str) -> String {
    match under_home(path) {
        Some("") => "\"$HOME\"/".to_owned(),
        Some(rest) => format!("\"$HOME\"/{}", quote(rest)),
        None => quote(path),
    }
}

/// The part of a node's path that is under the home directory. Relative paths start there too.
pub fn under_home(path: &str) -> Option<&str> {
    match path {
        "~" => Some(""),
        _ if path.starts_with('/') => None,
        _ => Some(
            path.strip_prefix("~/")
                .unwrap_or(path)
                .trim_start_matches('/'),
        ),
    }
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// `export A=a B=b; `, or nothing.
pub fn exports(variables: &[(String, String)]) -> String {
    let pairs: String = variables
        .iter()
        .map(|(name, value)| format!(" {name}={}", quote(value)))
        .collect();
    if pairs.is_empty() {
        pairs
    } else {
        format!("export{pairs}; ")
    }
}

#[derive(Debug, Clone, PartialEq)]
enum ShellContext {
    Single,
    Double,
    /// Inside `(…)` or `$(…)`, where quoting starts afresh.
    Subshell,
    Comment,
    Heredoc {
        end: String,
        literal: bool,
    },
}

/// Follows a command from its start, to know how a value must be written at the point reached.
#[derive(Default)]
pub(crate) struct Quoting {
    stack: Vec<ShellContext>,
    /// A here-document that starts after this line.
    announced: Option<ShellContext>,
    line: String,
    escaped: bool,
}

impl Quoting {
    pub(crate) fn advance(&mut self, text: &str) {
        for (index, c) in text.char_indices() {
            let previous = self.line.chars().next_back();
            let escaped = std::mem::take(&mut self.escaped);
            match (self.stack.last(), c) {
                (Some(ShellContext::Heredoc { end, .. }), '\n')
                    if self.line.trim_start_matches('\t') == end =>
                {
                    drop(self.stack.pop())
                }
                (Some(ShellContext::Single), '\'') => drop(self.stack.pop()),
                (Some(ShellContext::Comment), '\n') => {
                    self.stack.pop();
                    self.stack.extend(self.announced.take());
                }
                (
                    Some(
                        ShellContext::Heredoc { .. } | ShellContext::Single | ShellContext::Comment,
                    ),
                    _,
                ) => {}
                _ if escaped => {}
                (_, '\\') => self.escaped = true,
                (Some(ShellContext::Double), '"') | (Some(ShellContext::Subshell), ')') => {
                    drop(self.stack.pop())
                }
                (Some(ShellContext::Double), '(') if previous == Some('$') => {
                    self.stack.push(ShellContext::Subshell)
                }
                (Some(ShellContext::Double), _) => {}
                (_, '\'') => self.stack.push(ShellContext::Single),
                (_, '"') => self.stack.push(ShellContext::Double),
                (_, '(') => self.stack.push(ShellContext::Subshell),
                (_, '#') if previous.is_none_or(char::is_whitespace) => {
                    self.stack.push(ShellContext::Comment)
                }
                (_, '<') if previous != Some('<') && self.announced.is_none() => {
                    self.announced = heredoc(&text[index..])
                }
                (_, '\n') => self.stack.extend(self.announced.take()),
                _ => {}
            }
            if c == '\n' {
                self.line.clear()
            } else {
                self.line.push(c)
            }
        }
    }

    /// `value`, written so that bash reads it back unchanged at this point.
    pub(crate) fn literal(&self, value: &str) -> String {
        let escape = |special: &str| {
            value
                .chars()
                .flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c]))
                .collect()
        };
        match self.stack.last() {
            None | Some(ShellContext::Subshell) => quote(value),
            Some(ShellContext::Single) => value.replace('\'', r"'\''"),
            Some(ShellContext::Double) => escape("\\$`\""),
            Some(ShellContext::Heredoc { literal: false, .. }) => escape("\\$`"),
            Some(ShellContext::Heredoc { literal: true, .. }) => value.to_owned(),
            Some(ShellContext::Comment) => String::new(),
        }
    }
}

fn heredoc(text: &str) -> Option<ShellContext> {
    let word = text.strip_prefix("<<")?.trim_start_matches(['-', ' ']);
    let name = word.trim_start_matches(['\'', '"', '\\']);
    let end: String = name
        .chars()
        .take_while(|c| c.is_alphanumeric() || *c == '_')
        .collect();
    is_variable_name(&end).then_some(ShellContext::Heredoc {
        end,
        literal: name.len() < word.len(),
    })
}
