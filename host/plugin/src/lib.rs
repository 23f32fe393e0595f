//! Provider plugins: installing them, and calling them in a sandbox. It knows nothing of cluster records, the life
//! cycle or Ray.

mod bindings;
pub mod capabilities;
pub mod catalog;
mod component;
pub mod credentials;
mod details;
mod engine;
mod installed;
mod limiter;
pub mod machine;
pub mod managed;
mod permissions;
pub mod provider;
mod registry;
mod sandbox;
mod state;
pub mod streams;

pub use self::component::{PluginInfo, fault, label};
pub use self::details::PluginDetails;
pub use self::engine::{COMPILE, Engine, compile};
pub use self::installed::Plugins;
pub use self::limiter::PluginLimiter;
pub use self::permissions::Permissions;
pub use self::sandbox::{Guest, Plugin};
pub use self::state::state_scopes;
