//! Clients for Ray's GCS, its dashboard and its Jobs API. Each works over a stream that it is given, and does not know
//! how that was opened.

pub mod dashboard;
pub mod gcs;
pub mod jobs;
mod package;
pub mod proto;
pub mod submission;
