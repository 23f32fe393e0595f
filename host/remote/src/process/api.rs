//! The loopback API of a tree. The host makes its port and token, and a plugin sees neither.

use std::fs::TryLockError;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::files;
use serde::{Deserialize, Serialize};

/// In the tree's home.
pub const FILE: &str = "api.json";
/// Above Ray's own range and below the ports that systems hand out, so that no outgoing connection
/// takes one before its server starts.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

pub fn free_ports(count: usize) -> Result<Vec<u16>> {
    let bound = (0..2000)
        .filter_map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS))).ok());
    let listeners: Vec<_> = bound.take(count).collect();
    if listeners.len() < count {
        return Err(Error::new(
            ErrorKind::Local,
            "cannot find a free port on 127.0.0.1",
        ));
    }
    listeners
        .iter()
        .map(|listener| Ok(listener.local_addr()?.port()))
        .collect()
}

#[derive(Serialize, Deserialize)]
pub struct Api {
    pub port: u16,
    pub token: String,
}

impl Api {
    pub fn new() -> Result<Self> {
        Ok(Self {
            port: free_ports(1)?[0],
            token: files::random_hex::<32>(),
        })
    }

    /// None unless the tree's program holds its lock. Whoever else has the port must not get the token.
    pub fn listening(home: &Path) -> Result<Option<Self>> {
        let Some(file) = files::optional(std::fs::File::open(home.join(FILE)))? else {
            return Ok(None);
        };
        match file.try_lock_shared() {
            Ok(()) => Ok(None),
            Err(TryLockError::WouldBlock) => {
                Ok(serde_json::from_reader(std::io::BufReader::new(file)).ok())
            }
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}
