//! Commands that are made of several calls of a [`ClusterService`](crate::ClusterService), and so work through a server too.

mod command_job;

pub use self::command_job::CommandJob;
