//! An instance's disks, which can outlive it.

use raylift_sdk::{Host, Level};
use serde_json::Value;

use crate::api::{items, last_part};
use crate::inventory::Resource;

/// Makes sure that the instance boots a new disk, and by default that the disk is deleted with it.
///
/// Google names a boot disk after its instance, and attaches an existing disk of that name. Instance
/// names are reused, so the disk's name gets the mark of this creation.
pub(crate) fn name_boot_disk(instance: &mut Value, name: &str, mark: &str) {
    let disks = instance
        .get_mut("disks")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    for disk in disks.filter(|disk| disk["boot"] == true) {
        if disk["initializeParams"].is_object() && disk["initializeParams"]["diskName"].is_null() {
            let stem: String = name.chars().take(62 - mark.len()).collect();
            disk["initializeParams"]["diskName"] = format!("{stem}-{mark}").into();
            if disk["autoDelete"].is_null() {
                disk["autoDelete"] = true.into();
            }
        }
    }
}

pub(crate) fn warn_of_kept(host: &dyn Host, instance: &Resource) {
    let is_kept = |disk: &&Value| {
        disk["autoDelete"] != true && disk["type"] != "SCRATCH" && disk["mode"] != "READ_ONLY"
    };
    for disk in items(&instance.body["disks"]).iter().filter(is_kept) {
        let (disk, zone) = (last_part(&disk["source"]), &instance.zone);
        let message = format!(
            "the disk `{disk}` has no `autoDelete`, so it stays and is still billed; `gcloud compute disks delete {disk} --zone {zone}` deletes it"
        );
        host.log(Level::Warning, &message);
    }
}
