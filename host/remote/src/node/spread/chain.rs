//! Which node fetches from which.
//!
//! A node passes a file on while it is still receiving it. Nodes that start together therefore form a chain, in which each
//! link carries the file once and all carry it at the same time. Those that come later find many nodes that have all of it.

use std::sync::Arc;

use super::member::Member;

pub(super) const HEAD: usize = 0;

pub(super) struct Link<M> {
    pub(super) member: M,
    pub(super) bytes: u64,
    /// The node that it is fetching from.
    pub(super) source: Option<usize>,
    /// False while it is silent or cannot fetch, and once it has given up.
    pub(super) serves: bool,
}

pub(super) struct Chain<M = Arc<Member>>(pub(super) Vec<Link<M>>);

impl<M> Chain<M> {
    pub(super) fn from_head(head: M, size: u64) -> Self {
        let mut chain = Self(Vec::new());
        chain.add(head);
        chain.0[HEAD].bytes = size;
        chain
    }

    pub(super) fn add(&mut self, member: M) -> usize {
        self.0.push(Link {
            member,
            bytes: 0,
            source: None,
            serves: true,
        });
        self.0.len() - 1
    }

    /// The least busy of the nodes that came earlier, so that no two wait for each other.
    pub(super) fn source_for(&self, own: usize, avoided: &[usize]) -> usize {
        let mut readers = vec![0; self.0.len()];
        let others = self
            .0
            .iter()
            .enumerate()
            .filter(|(at, link)| *at != own && link.serves);
        others
            .filter_map(|(_, link)| link.source)
            .for_each(|source| readers[source] += 1);
        (0..own)
            .filter(|at| self.0[*at].serves && !avoided.contains(at))
            .min_by_key(|at| (readers[*at], std::cmp::Reverse((self.0[*at].bytes, *at))))
            .unwrap_or(HEAD)
    }
}

#[test]
fn nodes_form_a_chain_that_closes_around_one_that_fails() {
    let mut chain = Chain::from_head((), 100);
    for expected in 0..5 {
        let own = chain.add(());
        chain.0[own].source = Some(chain.source_for(own, &[]));
        assert_eq!(chain.0[own].source, Some(expected));
    }
    chain.0[3].serves = false;
    assert_eq!(chain.source_for(4, &[]), 2);
    assert_eq!(chain.source_for(4, &[2]), HEAD);

    // Once the first two have all of it, a late node does not queue at the end.
    (1..=2).for_each(|at| (chain.0[at].bytes, chain.0[at].source) = (100, None));
    chain.0[4].source = Some(2);
    let late = chain.add(());
    assert_eq!(chain.source_for(late, &[]), 1);
}
