//! How a plugin gets from its publisher to its users: its source, its signatures and its lock.

mod lock;
pub mod signature;
mod source;
#[cfg(test)]
mod tests;

pub use self::lock::{LOCK_FILE, Pin, PluginLock};
pub use self::source::{PluginSource, Repository, Requirement, Wanted, is_digest};
