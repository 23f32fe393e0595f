//! A reply in XML, as JSON. Every value is text, and every name starts with a capital letter.

use raylift_sdk::{Error, ErrorKind, Result};
use roxmltree::{Document, Node};
use serde_json::Value;

pub(super) fn parse(body: &[u8]) -> Result<Value> {
    let text = String::from_utf8_lossy(body);
    let document = Document::parse(text.trim_start())
        .map_err(|error| Error::new(ErrorKind::Other, format!("unexpected XML: {error}")))?;
    Ok(convert(document.root_element()))
}

fn convert(element: Node) -> Value {
    let mut children = element.children().filter(Node::is_element).peekable();
    let Some(first) = children.peek() else {
        return element.text().unwrap_or_default().into();
    };
    let is_list = element.tag_name().name().ends_with("Set")
        || ["item", "member"].contains(&first.tag_name().name());
    if is_list {
        return children.map(convert).collect();
    }
    let member = |child: Node| {
        let mut name = child.tag_name().name().to_owned();
        if let Some(initial) = name.get_mut(..1) {
            initial.make_ascii_uppercase();
        }
        (name, convert(child))
    };
    Value::Object(children.map(member).collect())
}
