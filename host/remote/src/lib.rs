//! Working on a cluster's hosts: commands, files, containers and Ray's processes. It knows nothing of plugins, plans or
//! the database.

pub mod compress;
pub mod node;
pub mod process;
pub mod scripts;
pub mod ssh;
pub mod transport;
