//! raylift destroys, and lets others use, only what the user pointed at.

mod access;
mod copying;
mod identity;
mod implied;
mod shared_hosts;
