//! What raylift decides, with no I/O: cluster files, hashes, plans and grants.

pub mod config;
pub mod cost;
pub mod diagnostic;
pub mod filter;
pub mod grants;
pub mod hash;
pub mod manifest;
pub mod names;
pub mod plan;
pub mod scale;
pub mod shell;
pub mod ship;
pub mod stamps;
pub mod tags;
pub mod tenancy;
pub mod text;
pub mod transfer;
pub mod yaml;
