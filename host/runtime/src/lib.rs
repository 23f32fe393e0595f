//! The life cycle of Ray clusters, and the [`Service`] that every command uses.
//!
//! Nothing here prints, or looks for a variable or a home directory by itself.

mod archive;
mod autoscaler;
mod backend;
pub mod cluster;
mod confirm;
pub mod conformance;
mod controller;
mod doctor;
mod event_log;
mod hosting;
mod load;
mod location;
mod machines;
mod managed;
mod open;
mod python;
mod reconcile;
mod results;
mod run_store;
mod runs;
mod service;
#[cfg(test)]
mod simulation;
mod spec;
mod store;
mod tenant;
pub mod workflows;

pub use self::autoscaler::process::{CONTROL, control};
pub use self::confirm::Confirm;
pub use self::controller::channel::HINT_FIELD;
pub use self::doctor::{Diagnosis, OwnRay};
pub use self::hosting::AuditHook;
pub use self::hosting::ledger::Month;
pub use self::hosting::quota::Requester;
pub use self::load::source::ClusterSource;
pub use self::load::upload::{ClusterUpload, read_for_server};
pub use self::load::{OpenOptions, Purpose, plugin_request};
pub use self::machines::client::{ClientTunnel, client_variables};
pub use self::machines::copy::Uploaded;
pub use self::machines::dump::{DumpParts, dump_this_machine, write_dump};
pub use self::machines::job_files::{JobDownload, JobDownloaded};
pub use self::machines::node::{Exec, Multiplexer, NodeHandle};
pub use self::machines::nodes::{Nodes, needs_tunnel};
pub use self::machines::served::{NodeServer, ServedNodes, describe_node};
pub use self::results::is_ray_gone;
pub use self::run_store::mark_runs_as_restored;
pub use self::runs::{
    LocalRuns, NewRun, Runs, WATCH, WatchUntil, is_whole_download, package_upload, unpack_files,
};
pub use self::service::{
    ClusterService, Execution, LeftRunning, LocalCluster, LocalService, NodeAccess, Service,
};
pub use self::tenant::{TenantFactory, TenantRuntime};
pub use raylift_plugin::machine::{Check, Verdict};
