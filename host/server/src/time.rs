//! Times as the database and the API have them.

use std::time::SystemTime;

pub(crate) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub(crate) fn now() -> String {
    timestamp(SystemTime::now())
}
