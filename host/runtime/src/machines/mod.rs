//! Observing and using a cluster whose provider gives machines. What changes one is in `reconcile`.

pub(crate) mod activity;
pub(crate) mod controllers;
pub(crate) mod copy;
pub(crate) mod deferred;
pub(crate) mod dump;
pub(crate) mod head;
pub(crate) mod job_files;
pub(crate) mod job_history;
pub(crate) mod left_behind;
pub(crate) mod mounts;
pub(crate) mod node;
pub(crate) mod nodes;
pub(crate) mod observe;
mod output;
pub(crate) mod pending;
pub(crate) mod presence;
pub(crate) mod probe;
pub(crate) mod ray_logs;
pub(crate) mod refresh;
pub(crate) mod requested;
pub(crate) mod status;
pub(crate) mod strays;
mod sync;
pub(crate) mod tunnel;
pub(crate) mod uploads;
pub(crate) mod usage;
pub(crate) mod work;
