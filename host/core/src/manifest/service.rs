//! Services whose address comes from the user's login, and never from a plugin or a cluster file.

/// The service and the region that `aws://SERVICE/REGION` names. A manifest leaves the region out.
pub fn service_of(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("aws://")?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}

/// A name with a dot could make `SERVICE.REGION.amazonaws.com` the address of someone's bucket.
pub(super) fn is_service(url: &str) -> bool {
    service_of(url).is_some_and(|(service, region)| {
        let is_plain = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
        !service.is_empty() && service.chars().all(is_plain) && region.is_empty()
    })
}
