//! The events of a controller or a run's watcher, as lines of JSON in a file.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use fs_err::os::unix::fs::OpenOptionsExt;
use raylift_core::api::Event;
use raylift_sys::{Sink, lock};
use serde_json::json;

const ROTATE_AT_BYTES: u64 = 4 << 20;
/// Of the nodes of one decision, so that an event stays a short line.
const NODES_NAMED: usize = 50;

/// A full disk must not stop its owner, so failure is no error.
pub(crate) fn event_log(path: PathBuf) -> Sink {
    let log = Mutex::new(None);
    Box::new(move |event| {
        let mut line = match event {
            Event::Output { .. } | Event::Trace { .. } | Event::Plan(_) | Event::Transfer(_) => {
                return;
            }
            other => json!(other),
        };
        let steps = line["plan"].as_array_mut().into_iter().flatten();
        steps
            .filter_map(|step| step["nodes"].as_array_mut())
            .for_each(|nodes| nodes.truncate(NODES_NAMED));
        line.as_object_mut()
            .into_iter()
            .for_each(|line| line.retain(|_, value| !value.is_null()));
        line["time"] = humantime::format_rfc3339_millis(SystemTime::now())
            .to_string()
            .into();
        let mut log = lock(&log);
        if path
            .metadata()
            .is_ok_and(|found| found.len() > ROTATE_AT_BYTES)
        {
            *log = fs_err::rename(&path, path.with_extension("old"))
                .ok()
                .and(None);
        }
        if log.is_none() {
            *log = fs_err::OpenOptions::new()
                .create(true)
                .append(true)
                .mode(0o600)
                .open(&path)
                .ok();
        }
        log.take_if(|file| file.write_all(format!("{line}\n").as_bytes()).is_err());
    })
}
