//! Connections that have shown no valid token. However many there are, others can still connect.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use raylift_sys::lock;
use tokio::sync::Notify;

#[derive(Default)]
struct Table {
    next_id: u64,
    count: usize,
    /// For each source, its connections from the oldest.
    by_source: HashMap<IpAddr, BTreeMap<u64, Arc<Notify>>>,
}

impl Table {
    fn remove(&mut self, source: IpAddr, id: u64) -> Option<Arc<Notify>> {
        let connections = self.by_source.get_mut(&source)?;
        let removed = connections.remove(&id)?;
        if connections.is_empty() {
            self.by_source.remove(&source);
        }
        self.count -= 1;
        Some(removed)
    }

    fn evict(&mut self) -> Option<()> {
        let (source, connections) = self
            .by_source
            .iter()
            .max_by_key(|(_, connections)| connections.len())?;
        let (source, oldest) = (*source, *connections.keys().next()?);
        self.remove(source, oldest)
            .map(|evicted| evicted.notify_one())
    }
}

pub(crate) struct AnonymousConnections {
    table: Arc<Mutex<Table>>,
    limit: usize,
}

/// One connection. It is among the extensions of each of its requests.
pub(crate) struct AnonymousConnection {
    table: Arc<Mutex<Table>>,
    source: IpAddr,
    id: u64,
    evicted: Arc<Notify>,
}

/// One machine can use every address of an IPv6 /64.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl AnonymousConnections {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            table: Arc::default(),
            limit,
        }
    }

    /// At the limit, the source with the most connections loses its oldest. That also works behind a
    /// proxy, where all have one source, because a client shows its token as soon as it has connected.
    pub(crate) fn add(&self, address: IpAddr) -> AnonymousConnection {
        let (mut table, source, evicted) = (
            lock(&self.table),
            source_of(address),
            Arc::new(Notify::new()),
        );
        if table.count >= self.limit {
            table.evict();
        }
        let id = table.next_id;
        (table.next_id, table.count) = (id + 1, table.count + 1);
        table
            .by_source
            .entry(source)
            .or_default()
            .insert(id, evicted.clone());
        AnonymousConnection {
            table: self.table.clone(),
            source,
            id,
            evicted,
        }
    }
}

impl AnonymousConnection {
    /// It has shown a token, and is never evicted.
    pub(crate) fn trust(&self) {
        lock(&self.table).remove(self.source, self.id);
    }

    pub(crate) async fn evicted(&self) {
        self.evicted.notified().await;
    }
}

impl Drop for AnonymousConnection {
    fn drop(&mut self) {
        self.trust();
    }
}

#[test]
fn the_busiest_source_loses_its_oldest_connection_without_a_token() {
    use futures_util::FutureExt;

    let anonymous = AnonymousConnections::new(3);
    let add = |address: &str| anonymous.add(address.parse().unwrap());
    let (quiet, trusted) = (add("10.0.0.1"), add("fd00::1"));
    trusted.trust();
    let flood = ["fd00::2", "fd00::3", "fd00::4", "fd00::5"].map(add);
    let is_evicted = |one: &AnonymousConnection| one.evicted().now_or_never().is_some();
    assert_eq!(flood.each_ref().map(is_evicted), [true, true, false, false]);
    assert!(!is_evicted(&quiet) && !is_evicted(&trusted));
}
