//! Deciding what to do: `plan(desired, observed, demand)`.
//!
//! A plan has at most one step for each node. It is made again from a new observation after
//! every round of work, until it is empty.

mod health;
mod planner;
mod removal;
mod restart;
mod step;
#[cfg(test)]
mod tests;

pub use self::health::{ClusterState, health};
pub use self::planner::plan;
pub use self::restart::restart_ray;
pub use self::step::{Action, Awaiting, Field, Line, Plan, Step, Verb, Work};
pub use crate::nodes::{
    Desired, Goal, MachineState, Node, NodeRole, Observed, Origin, Presence, Restart, Touched,
};
