//! The names of clusters and nodes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::hash::sha256_hex;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ClusterName(String);

impl ClusterName {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty()
            || text.chars().count() > 100
            || text.chars().any(char::is_control)
        {
            return Err("a cluster's name must be one line of 1 to 100 characters".into());
        }
        Ok(Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The same for every machine on which `creator` makes this cluster, so that two launchers
    /// that race make one cluster.
    pub fn id(&self, creator: &str) -> String {
        sha256_hex(format!("{self}\n{creator}"))[..12].to_owned()
    }
}

impl TryFrom<String> for ClusterName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `text` in at most `limit` characters that suit any file name, tag or host name. A hash marks
/// the ones that had to change, so different texts keep different slugs.
pub fn slug(text: &str, limit: usize) -> String {
    let words = text
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let plain = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    if plain == text && (1..=limit).contains(&plain.len()) {
        return plain;
    }
    let kept = plain[..plain.len().min(limit - 7)].trim_end_matches('-');
    format!("{kept}-{}", &sha256_hex(text)[..6])
        .trim_start_matches('-')
        .to_owned()
}

/// What the user calls a node: `head`, or a worker's type and slot.
pub fn node_name(head: bool, node_type: &str, slot: u32) -> String {
    match node_type {
        _ if head => "head".to_owned(),
        // The one type of Ray's `local` clusters, which no user wrote.
        "local.cluster.node" => format!("worker-{slot}"),
        _ => format!("{node_type}-{slot}"),
    }
}

/// What the platform calls it. The id keeps two users' clusters of one name apart.
pub fn unit_name(
    cluster: &ClusterName,
    cluster_id: &str,
    head: bool,
    node_type: &str,
    slot: u32,
) -> String {
    let id: String = cluster_id
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(4)
        .collect();
    let node = if head {
        "head".to_owned()
    } else {
        format!("{}-{slot}", slug(node_type, 17))
    };
    format!("ray-{}-{id}-{node}", slug(cluster.as_str(), 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slugs_are_plain_and_distinct() {
        let slugs = [
            "demo",
            "Demo",
            "a_b",
            "a.b",
            "日本",
            "../x",
            &"a".repeat(99),
        ]
        .map(|text| slug(text, 20));
        assert_eq!(slugs[0], "demo");
        assert_eq!(
            slugs.iter().collect::<std::collections::HashSet<_>>().len(),
            slugs.len()
        );
        for slug in slugs {
            assert!(slug.len() <= 20 && !slug.starts_with('-'), "{slug}");
            assert!(
                slug.chars()
                    .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-')),
                "{slug}"
            );
        }
    }

    #[test]
    fn the_longest_unit_name_fits_the_interface() {
        let cluster = ClusterName::parse(&"c".repeat(100)).unwrap();
        assert!(
            unit_name(
                &cluster,
                &cluster.id("me"),
                false,
                &"t".repeat(100),
                999_999
            )
            .len()
                <= 55
        );
    }
}
