//! Write a raylift provider as a plain Rust trait.
//!
//! A provider is a [`Provider`] that is also [`Machines`] or [`Managed`](managed::Managed), a
//! `plugin.yaml` manifest and one [`export!`] line. It reaches the world only through the [`Host`]
//! in its [`Cluster`], so its tests run natively against [`testing::FakeHost`].
//!
//! ```
//! use raylift_sdk::http::{Request, Response};
//! use raylift_sdk::testing::FakeHost;
//! use raylift_sdk::{Cluster, Created, Machine, Machines, NoConfig, Provider, Result, Step, Tags, Unit};
//! use serde_json::{Value, json};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Config {
//!     rack: String,
//! }
//!
//! struct Acme;
//!
//! fn post(cluster: &Cluster<Acme>, path: &str, body: Value) -> Result<Response> {
//!     let request = Request::post(format!("https://acme.example/{path}"));
//!     cluster.host.send_one(request.credential("api").json(&body))
//! }
//!
//! impl Provider for Acme {
//!     type Config = Config;
//!     type NodeConfig = NoConfig;
//!
//!     fn location(cluster: &Cluster<Self>) -> String {
//!         format!("rack {}", cluster.provider.rack)
//!     }
//! }
//!
//! impl Machines for Acme {
//!     fn list(cluster: &Cluster<Self>, _head_only: bool) -> Result<Vec<Machine>> {
//!         let request = Request::get("https://acme.example/hosts").query("cluster", &cluster.name);
//!         let hosts: Vec<(String, Tags)> = cluster.host.call(request.credential("api"))?;
//!         Ok(hosts.into_iter().map(|(ip, tags)| Machine::over_ssh(&ip, &ip).with_tags(tags)).collect())
//!     }
//!
//!     fn create(cluster: &Cluster<Self>, units: &[Unit<NoConfig>]) -> Result<Step<Created>> {
//!         let create = |unit: &Unit<NoConfig>| {
//!             post(cluster, "create", json!({"name": unit.name, "tags": unit.tags}))?.json()
//!         };
//!         Ok(Step::Done(units.iter().map(create).collect()))
//!     }
//!
//!     fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
//!         post(cluster, "tag", json!({"id": id, "tags": tags})).map(|_| Step::Done(()))
//!     }
//!
//!     fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
//!         post(cluster, "release", json!({"ids": ids})).map(|_| Step::Done(()))
//!     }
//! }
//!
//! let host = FakeHost::default();
//! host.expect_http("GET", "https://acme.example/hosts?cluster=test", 200, json!([["a1", {}]]));
//! let cluster = host.cluster::<Acme>(json!({"provider": {"rack": "a"}}));
//! assert_eq!(Acme::list(&cluster, false).unwrap()[0].id, "a1");
//! ```

mod error;
#[doc(hidden)]
pub mod glue;
mod host;
pub mod http;
pub mod json;
mod machine;
pub mod managed;
pub mod nodes;
mod optional;
pub mod process;
mod provider;
pub mod testing;

/// The generated bindings of what every plugin has. Their types are re-exported where they are plain.
#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk; world base {
            include raylift:provider/capabilities@1.1.0;
            export raylift:provider/provider@1.1.0;
        }",
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_bindings",
        default_bindings_module: "raylift_sdk::wit",
        generate_unused_types: true,
    });
}

// The other interfaces stand apart, so that a plugin exports only those that it names.

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_machines {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-machines; world only-machines { export raylift:provider/machines@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_machines_bindings",
        default_bindings_module: "raylift_sdk::wit_machines",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_managed {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-managed; world only-managed { export raylift:provider/managed@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_managed_bindings",
        default_bindings_module: "raylift_sdk::wit_managed",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_suspend {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-suspend; world only-suspend { export raylift:provider/suspend@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_suspend_bindings",
        default_bindings_module: "raylift_sdk::wit_suspend",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_discovery {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-discovery; world only-discovery { export raylift:provider/discovery@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_discovery_bindings",
        default_bindings_module: "raylift_sdk::wit_discovery",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_importing {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-importing; world only-importing { export raylift:provider/importing@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_importing_bindings",
        default_bindings_module: "raylift_sdk::wit_importing",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_infrastructure {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-infrastructure; world only-infrastructure { export raylift:provider/infrastructure@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_infrastructure_bindings",
        default_bindings_module: "raylift_sdk::wit_infrastructure",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_doctor {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-doctor; world only-doctor { export raylift:provider/doctor@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_doctor_bindings",
        default_bindings_module: "raylift_sdk::wit_doctor",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_pricing {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-pricing; world only-pricing { export raylift:provider/pricing@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_pricing_bindings",
        default_bindings_module: "raylift_sdk::wit_pricing",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_node_access {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-node-access; world only-node-access { export raylift:provider/node-access@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_node_access_bindings",
        default_bindings_module: "raylift_sdk::wit_node_access",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_stored_jobs {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-stored-jobs; world only-stored-jobs { export raylift:provider/stored-jobs@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_stored_jobs_bindings",
        default_bindings_module: "raylift_sdk::wit_stored_jobs",
    });
}

#[doc(hidden)]
#[allow(unsafe_code, unreachable_pub, clippy::all)]
pub mod wit_migration {
    wit_bindgen::generate!({
        path: "../wit",
        inline: "package raylift:sdk-migration; world only-migration { export raylift:provider/migration@1.1.0; }",
        with: { "raylift:provider/types@1.1.0": crate::wit::raylift::provider::types },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_migration_bindings",
        default_bindings_module: "raylift_sdk::wit_migration",
    });
}

pub use error::Result;
pub use host::Host;
pub use machine::{Carried, Created, Machines, Tags, Unit, tag};
pub use optional::{
    Discover, Doctor, Found, Import, Imported, Infrastructure, Migrate, Pricing, StoredJobs,
    Suspend,
};
pub use provider::{
    Cluster, NoConfig, NodeType, Normalized, Prepared, Provider, Step, provider_section,
};
pub use wit::raylift::provider::credentials::Description as Credential;
pub use wit::raylift::provider::system::Level;
pub use wit::raylift::provider::types::{
    Endpoint, Error, ErrorKind, MachineState, Route, UrlRoute,
};
pub use wit_doctor::exports::raylift::provider::doctor::{Check, Verdict};
pub use wit_machines::exports::raylift::provider::machines::{
    Access, Host as Computer, LocalAccess, Machine, SshAccess,
};

pub use wit_pricing::exports::raylift::provider::pricing::Price;
pub use wit_stored_jobs::exports::raylift::provider::stored_jobs::{Job as StoredJob, Stored};

/// Commands on the cluster's hosts.
pub mod ssh {
    pub use crate::wit::raylift::provider::ssh::{Command, Output};
}

/// Makes a [`Provider`] the plugin of this crate, with the `plugin.yaml` beside `Cargo.toml` as its
/// manifest. Name each other trait that it has: `export!(MyProvider: Machines, Suspend, Discover)`.
#[macro_export]
macro_rules! export {
    (@Machines) => {
        $crate::wit_machines::export_machines_bindings!(RayliftPlugin);
    };
    (@Managed) => {
        $crate::wit_managed::export_managed_bindings!(RayliftPlugin);
    };
    (@Suspend) => {
        $crate::wit_suspend::export_suspend_bindings!(RayliftPlugin);
    };
    (@Discover) => {
        $crate::wit_discovery::export_discovery_bindings!(RayliftPlugin);
    };
    (@Import) => {
        $crate::wit_importing::export_importing_bindings!(RayliftPlugin);
    };
    (@Infrastructure) => {
        $crate::wit_infrastructure::export_infrastructure_bindings!(RayliftPlugin);
    };
    (@Doctor) => {
        $crate::wit_doctor::export_doctor_bindings!(RayliftPlugin);
    };
    (@Pricing) => {
        $crate::wit_pricing::export_pricing_bindings!(RayliftPlugin);
    };
    (@NodeAccess) => {
        $crate::wit_node_access::export_node_access_bindings!(RayliftPlugin);
    };
    (@Migrate) => {
        $crate::wit_migration::export_migration_bindings!(RayliftPlugin);
    };
    (@StoredJobs) => {
        $crate::wit_stored_jobs::export_stored_jobs_bindings!(RayliftPlugin);
    };
    ($provider:ty: $($interface:ident),+) => {
        #[doc(hidden)]
        pub type RayliftPlugin = $crate::glue::Exported<$provider>;

        #[cfg(target_arch = "wasm32")]
        #[allow(unsafe_code)]
        const _: () = {
            const TEXT: &[u8] = include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/plugin.yaml"));

            #[unsafe(link_section = "raylift:manifest")]
            #[used]
            static MANIFEST: [u8; TEXT.len()] = *TEXT.first_chunk().unwrap();

            $crate::wit::export_bindings!(RayliftPlugin);
            $(const _: () = { $crate::export!(@$interface); };)+
        };
    };
}
