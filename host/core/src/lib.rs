//! What raylift decides, with no I/O: cluster files, hashes, plans and grants.

pub mod api;
pub mod autostop;
pub mod budget;
pub mod config;
pub mod cost;
pub mod diagnostic;
pub mod digests;
pub mod filter;
pub mod grants;
pub mod hash;
pub mod health;
pub mod manifest;
pub mod names;
mod nodes;
mod open_enum;
pub mod plan;
mod resources;
pub mod run;
pub mod scale;
pub mod shell;
pub mod ship;
pub mod tags;
pub mod tenancy;
pub mod text;
pub mod time;
pub mod transfer;
pub mod yaml;
