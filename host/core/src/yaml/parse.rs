//! Builds a tree from libyaml's events, within the limits.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use indexmap::IndexMap;
use libyaml_safer::{Event, EventData, Mark, Parser, ScalarStyle};
use serde_json::Value;

use super::{MAX_DEPTH, MAX_EXPANDED_BYTES, MAX_VALUES, Position, YamlContent, YamlNode, resolve};
use crate::diagnostic::Diagnostic;
use crate::text::shorten;

type Parsed<T> = Result<T, Box<Diagnostic>>;

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
}

struct Builder<'a> {
    text: &'a str,
    parser: Parser<&'a [u8]>,
    /// Each with its size and the depth within it.
    anchors: HashMap<String, (YamlNode, Size, usize)>,
    size: Size,
    deepest: usize,
    reached: Position,
    warnings: Vec<Diagnostic>,
}

/// The documents that are not empty. Without `several`, a second one is an error.
pub(super) fn parse(text: &str, several: bool) -> Parsed<(Vec<YamlNode>, Vec<Diagnostic>)> {
    refuse_control_characters(text)?;
    // The scanner expects a line break before the end of a block scalar.
    let ended = format!("{text}{}", if text.ends_with('\n') { "" } else { "\n" });
    let mut parser = Parser::new();
    parser.set_input(ended.as_bytes());
    let mut builder = Builder {
        text,
        parser,
        anchors: HashMap::new(),
        size: Size::default(),
        deepest: 0,
        reached: (1, 1),
        warnings: Vec::new(),
    };
    let mut roots = Vec::new();
    loop {
        let event = builder.next()?;
        match event.data {
            EventData::StreamEnd => break,
            EventData::StreamStart { .. }
            | EventData::DocumentStart { .. }
            | EventData::DocumentEnd { .. } => {}
            _ => {
                let node = builder.node(event, 0)?;
                if matches!(
                    node.content,
                    YamlContent::Scalar {
                        value: Value::Null,
                        ..
                    }
                ) {
                    continue;
                } else if !several && !roots.is_empty() {
                    return Err(error(
                        node.place,
                        "a second YAML document starts here, and there may be only one",
                    ));
                }
                roots.push(node);
            }
        }
    }
    Ok((roots, builder.warnings))
}

fn refuse_control_characters(text: &str) -> Parsed<()> {
    for (line, content) in text.lines().enumerate() {
        let forbidden = |c: char| {
            (c.is_control() && c != '\t' && c != '\u{85}') || matches!(c, '\u{fffe}' | '\u{ffff}')
        };
        if let Some((column, c)) = content.chars().enumerate().find(|(_, c)| forbidden(*c)) {
            return Err(error(
                (line + 1, column + 1),
                format!("YAML does not allow the character U+{:04X}", c as u32),
            ));
        }
    }
    Ok(())
}

fn place(mark: Mark) -> Position {
    (mark.line as usize + 1, mark.column as usize + 1)
}

fn error((line, column): Position, message: impl Into<String>) -> Box<Diagnostic> {
    Box::new(Diagnostic {
        line: Some(line),
        column: Some(column),
        ..Diagnostic::error("", message)
    })
}

impl Builder<'_> {
    fn next(&mut self) -> Parsed<Event> {
        // The scanner panics on a few malformed tags, such as `[!a, b]`.
        let Ok(event) = catch_unwind(AssertUnwindSafe(|| self.parser.parse())) else {
            return Err(Box::new(
                error(self.reached, "invalid YAML at or after this point")
                    .hint("put a value that starts with `!` in quotes"),
            ));
        };
        let event = event.inspect(|event| self.reached = place(event.end_mark));
        event.map_err(|failure| {
            let mut at = failure.problem_mark().map_or((1, 1), place);
            let mut message = format!("invalid YAML: {}", failure.problem());
            if let (Some(context), Some(start)) = (failure.context(), failure.context_mark().map(place)) {
                if start.0 != at.0 {
                    message += &format!(" {context} that starts on line {}", start.0);
                }
                if at.0 > self.text.lines().count() {
                    at = start;
                }
            }
            let line = self.text.lines().nth(at.0 - 1).unwrap_or("");
            let hint = match line.chars().nth(at.1 - 1) {
                _ if self.text.contains('\u{a0}') => {
                    Some("the file has a no-break space (U+00A0), which YAML takes for text: type a plain space")
                }
                _ if line.starts_with("```") => Some("remove the Markdown fence"),
                Some('\t') => Some("indent with spaces, not tabs"),
                Some('%' | '@' | '`') => Some("put the value in quotes, or fill in this placeholder"),
                Some('{') if line.contains("${") => Some("inside `{…}` and `[…]`, put a value with `${…}` in quotes"),
                Some(':') => Some("check the indentation, and put a value that holds `: ` in quotes"),
                _ => None,
            };
            Box::new(Diagnostic { hint: hint.map(str::to_owned), ..*error(at, message) })
        })
    }

    fn grow(&mut self, size: Size, depth: usize, at: Position) -> Parsed<()> {
        self.size = Size {
            values: self.size.values + size.values,
            bytes: self.size.bytes + size.bytes,
        };
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH {
            Err(error(
                at,
                format!("values are nested deeper than the limit of {MAX_DEPTH}"),
            ))
        } else if self.size.values > MAX_VALUES || self.size.bytes > MAX_EXPANDED_BYTES {
            let limits = format!("{MAX_VALUES} values or {} MiB", MAX_EXPANDED_BYTES >> 20);
            Err(error(
                at,
                format!("with its aliases expanded, the file passes the limit of {limits}"),
            ))
        } else {
            Ok(())
        }
    }

    fn node(&mut self, event: Event, depth: usize) -> Parsed<YamlNode> {
        let at = place(event.start_mark);
        let (before, deepest_before) = (self.size, std::mem::replace(&mut self.deepest, depth));
        self.grow(
            Size {
                values: 1,
                bytes: 0,
            },
            depth,
            at,
        )?;
        let (anchor, content) = match event.data {
            EventData::Alias { anchor } => {
                let unknown = || {
                    error(
                        at,
                        format!(
                            "the alias `*{}` has no anchor before it",
                            shorten(&anchor, 40)
                        ),
                    )
                };
                let &(_, size, within) = self.anchors.get(&anchor).ok_or_else(unknown)?;
                self.grow(size, depth + within, at)?;
                (None, self.anchors[&anchor].0.content.clone())
            }
            EventData::Scalar {
                anchor,
                tag,
                value,
                style,
                ..
            } => {
                self.grow(
                    Size {
                        values: 0,
                        bytes: value.len(),
                    },
                    depth,
                    at,
                )?;
                (anchor, scalar(value, tag.as_deref(), style, at)?)
            }
            EventData::SequenceStart { anchor, .. } => (anchor, self.list(depth)?),
            EventData::MappingStart { anchor, .. } => (anchor, self.map(depth)?),
            _ => return Err(error(at, "invalid YAML: expected a value")),
        };
        let node = YamlNode { content, place: at };
        if let Some(anchor) = anchor {
            let size = Size {
                values: self.size.values - before.values,
                bytes: self.size.bytes - before.bytes,
            };
            self.anchors
                .insert(anchor, (node.clone(), size, self.deepest - depth));
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Parsed<YamlContent> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event {
                    data: EventData::SequenceEnd,
                    ..
                } => return Ok(YamlContent::List(items)),
                event => items.push(self.node(event, depth + 1)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Parsed<YamlContent> {
        let (mut own, mut merged) = (IndexMap::<String, YamlNode>::new(), IndexMap::new());
        loop {
            let key = match self.next()? {
                Event {
                    data: EventData::MappingEnd,
                    ..
                } => break,
                event => self.node(event, depth + 1)?,
            };
            let event = self.next()?;
            let value = YamlNode {
                place: key.place,
                ..self.node(event, depth + 1)?
            };
            let name = match key.content {
                YamlContent::Scalar {
                    value: name,
                    plain: true,
                } if name == "<<" => {
                    merge_into(&mut merged, value)?;
                    continue;
                }
                YamlContent::Scalar {
                    value: Value::String(name),
                    ..
                } => name,
                YamlContent::Scalar { value, .. } => value.to_string(),
                _ => {
                    return Err(Box::new(
                        error(key.place, "a key must be text")
                            .hint("fill in this placeholder, or put it in quotes"),
                    ));
                }
            };
            if let Some(earlier) = own.insert(name.clone(), value) {
                let message = format!(
                    "`{}` is given twice, and this replaces the one on line {}",
                    shorten(&name, 60),
                    earlier.place.0
                );
                self.warnings.push(Diagnostic {
                    line: Some(key.place.0),
                    column: Some(key.place.1),
                    ..Diagnostic::warning("", message)
                });
            }
        }
        merged.extend(own);
        Ok(YamlContent::Map(merged))
    }
}

fn merge_into(merged: &mut IndexMap<String, YamlNode>, value: YamlNode) -> Parsed<()> {
    let at = value.place;
    let sources = if let YamlContent::List(items) = value.content {
        items
    } else {
        vec![value]
    };
    // The first in a list wins.
    for source in sources.into_iter().rev() {
        let YamlContent::Map(entries) = source.content else {
            return Err(error(at, "`<<` takes a mapping, or a list of them"));
        };
        merged.extend(entries);
    }
    Ok(())
}

fn scalar(
    text: String,
    tag: Option<&str>,
    style: ScalarStyle,
    at: Position,
) -> Parsed<YamlContent> {
    let plain = style == ScalarStyle::Plain && tag.is_none();
    let value = match tag.map(|tag| tag.strip_prefix("tag:yaml.org,2002:").unwrap_or(tag)) {
        None if plain => resolve(&text),
        None | Some("str") => text.into(),
        Some("int" | "bool" | "null") => resolve(&text),
        Some("float") => text
            .parse::<f64>()
            .map_or_else(|_| resolve(&text), Value::from),
        Some(other) => {
            let message = format!("the YAML tag `{}` is not supported", shorten(other, 60));
            return Err(Box::new(
                error(at, message).hint("put a value that starts with `!` in quotes"),
            ));
        }
    };
    Ok(YamlContent::Scalar { value, plain })
}
