//! The requests, results, events and errors that the command line, the server and Python exchange.
//!
//! Their serialised names are public, and so are their names in the OpenAPI document.

mod error;
mod event;
pub mod nodes;
pub mod people;
mod question;
mod requests;
mod results;
mod runs;
pub mod server;
mod status;

pub use self::error::{Error, ErrorCode, ErrorKind, Result, chain};
pub use self::event::{Estimate, Event, Phase, Proposal, TransferProgress};
pub use self::question::{Question, QuestionKind};
pub use self::requests::{
    ClusterFile, DownRequest, ExecRequest, PowerRequest, RunEnv, UpRequest, WaitOptions,
};
pub use self::results::{Listing, Removal, Summary, Validation};
pub use self::runs::{
    Attempt, AttemptOutcome, Run, RunCluster, RunCursor, RunDownload, RunOptions, RunOutput,
    RunRequest, RunStarted, RunState,
};
pub use self::status::{
    Application, ControllerStatus, Cost, Countdown, DemandKind, NodeKind, NodeStatus, Pending,
    PluginVersions, RayState, RayStatus, RecentFailure, ResourceUsage, Status,
};
