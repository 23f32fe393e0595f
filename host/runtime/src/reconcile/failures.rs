//! The nodes that a run has given up on, and the one error that tells of them all.

use indexmap::IndexMap;
use raylift_core::api::{Error, ErrorKind};
use raylift_core::text::{count, quoted};

#[derive(Default)]
pub(crate) struct Failures {
    /// By the step's key. A node that only waited in vain for the head has no error of its own.
    nodes: IndexMap<String, (String, Option<Error>)>,
}

impl Failures {
    pub(crate) fn contains(&self, key: &str) -> bool {
        self.nodes.contains_key(key)
    }

    pub(crate) fn insert(&mut self, key: &str, name: &str, error: Option<Error>) {
        self.nodes.insert(key.to_owned(), (name.to_owned(), error));
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.nodes.retain(|key, _| keep(key));
    }

    /// Nodes that failed in the same way are told of once.
    pub(crate) fn error(&self) -> Option<Error> {
        let mut alike = IndexMap::<&str, (Vec<&str>, &Error)>::new();
        for (name, error) in self
            .nodes
            .values()
            .filter_map(|(name, error)| Some((name, error.as_ref()?)))
        {
            alike
                .entry(error.message.lines().next().unwrap_or_default())
                .or_insert((Vec::new(), error))
                .0
                .push(name);
        }
        let report_to_ray = |(names, error): &(Vec<&str>, &Error)| {
            format!(
                "{} {}: {error}",
                if names.len() == 1 { "node" } else { "nodes" },
                quoted(names)
            )
        };
        let first = alike.first()?.1;
        let mut error = match alike.len() {
            1 => Error::new(first.1.kind, report_to_ray(first)),
            _ => {
                let failed = count(alike.values().map(|(names, _)| names.len()).sum(), "node");
                let each: Vec<_> = alike
                    .values()
                    .take(10)
                    .map(|group| report_to_ray(group).replace('\n', "\n  "))
                    .collect();
                let agree = alike.values().all(|(_, error)| error.kind == first.1.kind);
                Error::new(
                    if agree {
                        first.1.kind
                    } else {
                        ErrorKind::NodeFailed
                    },
                    format!("{failed} failed\n{}", each.join("\n")),
                )
            }
        };
        error.hint = alike.values().find_map(|(_, error)| error.hint.clone());
        Some(error)
    }
}
