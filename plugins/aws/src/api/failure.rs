//! AWS's errors. Their code says more than their status: EC2 answers 500 for a zone with no capacity.

use raylift_sdk::http::Response;
use raylift_sdk::json::text;
use raylift_sdk::{Error, ErrorKind};
use serde_json::Value;

pub(crate) type Reply<T = Value> = Result<T, Failure>;

#[derive(Debug, Clone)]
pub(crate) struct Failure {
    /// Empty where AWS gave none.
    pub(crate) code: String,
    pub(crate) error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            code: String::new(),
            error,
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

fn kind_of(code: &str) -> Option<ErrorKind> {
    Some(match code {
        "RequestLimitExceeded" | "TooManyRequestsException" | "TooManyUpdates" => {
            ErrorKind::Throttled
        }
        _ if code.contains("Throttl") => ErrorKind::Throttled,
        // `Unsupported` is a zone that does not offer the instance type.
        "Unsupported"
        | "SpotMaxPriceTooLow"
        | "UnfulfillableCapacity"
        | "ReservationCapacityExceeded" => ErrorKind::NoCapacity,
        _ if code.starts_with("Insufficient") => ErrorKind::NoCapacity,
        "MaxSpotInstanceCountExceeded" => ErrorKind::Quota,
        _ if code.contains("LimitExceeded") => ErrorKind::Quota,
        "Blocked" | "OptInRequired" | "PendingVerification" => ErrorKind::Denied,
        _ if advice(code).is_some() => ErrorKind::Denied,
        "NoSuchEntity" | "NoSuchResourceException" => ErrorKind::NotFound,
        _ if code.contains("NotFound") => ErrorKind::NotFound,
        _ => return None,
    })
}

fn is_forbidden(code: &str) -> bool {
    code == "UnauthorizedOperation" || code.starts_with("AccessDenied")
}

fn advice(code: &str) -> Option<&'static str> {
    Some(match code {
        _ if is_forbidden(code) => "the manual's page on AWS has the policy that raylift needs",
        "AuthFailure.ServiceLinkedRoleCreationNotPermitted" => {
            "run `aws iam create-service-linked-role --aws-service-name spot.amazonaws.com` once, as an administrator"
        }
        "ExpiredToken" | "ExpiredTokenException" | "RequestExpired" => {
            "your temporary AWS keys have expired, or this machine's clock is wrong"
        }
        "AuthFailure"
        | "InvalidClientTokenId"
        | "InvalidSignatureException"
        | "SignatureDoesNotMatch"
        | "UnrecognizedClientException" => {
            "check your AWS keys and this machine's clock, and that the account has turned on the region"
        }
        _ => return None,
    })
}

impl Failure {
    pub(super) fn read(action: &str, response: Response, body: &Value) -> Self {
        let parts = [&body["Errors"]["Error"], &body["Error"], body];
        let find = |keys: [&str; 2]| {
            let mut values = parts
                .iter()
                .flat_map(|part| keys.map(|key| text(&part[key])));
            values.find(|value| !value.is_empty()).unwrap_or_default()
        };
        let code = find(["Code", "__type"])
            .rsplit('#')
            .next()
            .unwrap_or_default();
        // That part is long, and only `aws sts decode-authorization-message` can read it.
        let mut words = find(["Message", "message"]).split(" Encoded authorization failure");
        let words = words.next().unwrap_or_default();

        let mut error = response.success().expect_err("the status is a failure");
        error.kind = kind_of(code).unwrap_or(error.kind);
        error.hint = advice(code).map(str::to_owned);
        error.message = match code {
            "" => format!("`{action}` failed: {}", error.message),
            _ => format!("`{action}` failed: {words} ({code})"),
        };
        Self {
            code: code.to_owned(),
            error,
        }
    }

    /// The login is valid, but lacks a permission.
    pub(crate) fn is_forbidden(&self) -> bool {
        is_forbidden(&self.code)
    }
}

pub(crate) trait Tolerate<T> {
    /// None where it has failed with one of these codes.
    fn tolerate(self, codes: &[&str]) -> Reply<Option<T>>;

    /// None where the login lacks the permission.
    fn if_permitted(self) -> Reply<Option<T>>;
}

impl<T> Tolerate<T> for Reply<T> {
    fn tolerate(self, codes: &[&str]) -> Reply<Option<T>> {
        match self {
            Err(failure) if codes.contains(&failure.code.as_str()) => Ok(None),
            other => other.map(Some),
        }
    }

    fn if_permitted(self) -> Reply<Option<T>> {
        match self {
            Err(failure) if failure.is_forbidden() => Ok(None),
            other => other.map(Some),
        }
    }
}
