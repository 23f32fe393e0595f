//! The address of a service. A cluster file chooses only the region, and so only among AWS's own addresses.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::shorten;
use url::Url;

use super::source::Settings;

/// A partition's regions start with `prefix`. Its IAM has one host, and is signed for one region.
struct Partition {
    prefix: &'static str,
    domain: &'static str,
    iam: (&'static str, &'static str),
}

const PARTITIONS: [Partition; 4] = [
    Partition {
        prefix: "cn-",
        domain: "amazonaws.com.cn",
        iam: ("iam.cn-north-1", "cn-north-1"),
    },
    Partition {
        prefix: "us-gov-",
        domain: "amazonaws.com",
        iam: ("iam.us-gov", "us-gov-west-1"),
    },
    Partition {
        prefix: "eusc-",
        domain: "amazonaws.eu",
        iam: ("iam.eusc-de-east-1", "eusc-de-east-1"),
    },
    Partition {
        prefix: "",
        domain: "amazonaws.com",
        iam: ("iam", "us-east-1"),
    },
];

/// Like `us-west-2`. That rules out `s3-us-west-2` and the like, under which anyone can have a bucket.
fn is_region(text: &str) -> bool {
    let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_lowercase());
    match text.split('-').collect::<Vec<_>>().split_last() {
        Some((number, words @ [first, _, ..])) => {
            (first.len() == 2 || *first == "eusc")
                && words.len() <= 3
                && words.iter().all(is_word)
                && (1..=2).contains(&number.len())
                && number.bytes().all(|c| c.is_ascii_digit())
        }
        _ => false,
    }
}

/// The name of a service in `AWS_ENDPOINT_URL_NAME`.
fn variable_suffix(service: &str) -> String {
    match service {
        "monitoring" => "CLOUDWATCH".into(),
        "servicequotas" => "SERVICE_QUOTAS".into(),
        "portal.sso" => "SSO".into(),
        "oidc" => "SSO_OIDC".into(),
        other => other.to_uppercase().replace('-', "_"),
    }
}

pub(crate) struct Endpoint {
    pub(crate) url: Url,
    pub(super) service: String,
    pub(super) signing_region: String,
}

impl Endpoint {
    pub(super) fn find(settings: &Settings, service: &str, region: &str) -> Result<Self> {
        let invalid = |message| Error::new(ErrorKind::InvalidConfig, message);
        let partition = PARTITIONS
            .iter()
            .find(|partition| is_region(region) && region.starts_with(partition.prefix));
        let Some(partition) = partition else {
            let region = shorten(&region.escape_debug().to_string(), 60);
            return Err(invalid(format!("`{region}` is not an AWS region"))
                .hint("a region is like `us-west-2`"));
        };
        let prefix = if service == "pricing" { "api." } else { "" };
        let regional = format!("{prefix}{service}.{region}");
        let (host, signing_region) = match service {
            "iam" => partition.iam,
            _ => (regional.as_str(), region),
        };
        let address = settings
            .endpoint_url(&variable_suffix(service))
            .unwrap_or_else(|| format!("https://{host}.{}", partition.domain));
        let url = Url::parse(&address).ok().filter(|url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url.password().is_none()
        });
        let not_a_url = || {
            invalid("the AWS endpoint that you have set is not a plain http or https URL".into())
                .hint("check `AWS_ENDPOINT_URL`, and `endpoint_url` in your AWS profile")
        };
        Ok(Self {
            url: url.ok_or_else(not_a_url)?,
            service: service.to_owned(),
            signing_region: signing_region.to_owned(),
        })
    }
}
