//! What the server remembers of Ray's dashboards: where they are, and the links that it has given out.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use raylift_ray::jobs::Jobs;
use raylift_runtime::LocalCluster;

use crate::tokens::Principal;

pub(crate) struct DashboardHandle {
    pub(crate) cluster: LocalCluster,
    pub(crate) jobs: Jobs,
}

#[derive(Clone)]
pub(crate) struct Ticket {
    pub(crate) made: Instant,
    pub(crate) principal: Principal,
    pub(crate) tenant: String,
    pub(crate) cluster: String,
}

#[derive(Default)]
pub(crate) struct Tickets(pub(crate) Mutex<HashMap<String, Ticket>>);
