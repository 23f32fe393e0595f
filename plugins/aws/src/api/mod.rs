//! Calling AWS. Inputs and replies are JSON here, whatever a service speaks.

mod failure;
mod query;
mod xml;

use std::collections::BTreeSet;

use data_encoding::HEXLOWER;
use raylift_sdk::http::{Request, Response};
use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Error, ErrorKind, Host, Level};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub(crate) use self::failure::{Failure, Reply, Tolerate};
use crate::Aws;

#[derive(Clone, Copy)]
enum Protocol {
    /// A form with this API version, and XML in reply.
    Query(&'static str),
    /// With the prefix of its actions, and the version of the encoding.
    Json(&'static str, &'static str),
}

#[derive(Clone, Copy)]
pub(crate) struct Service(&'static str, Protocol);

pub(crate) const EC2: Service = Service("ec2", Protocol::Query("2016-11-15"));
pub(crate) const IAM: Service = Service("iam", Protocol::Query("2010-05-08"));
pub(crate) const STS: Service = Service("sts", Protocol::Query("2011-06-15"));
pub(crate) const SSM: Service = Service("ssm", Protocol::Json("AmazonSSM", "1.1"));
pub(crate) const CLOUDWATCH: Service = Service(
    "monitoring",
    Protocol::Json("GraniteServiceVersion20100801", "1.0"),
);
pub(crate) const PRICING: Service =
    Service("pricing", Protocol::Json("AWSPriceListService", "1.1"));
pub(crate) const QUOTAS: Service = Service(
    "servicequotas",
    Protocol::Json("ServiceQuotasV20190624", "1.1"),
);

#[derive(Clone)]
pub(crate) struct Call {
    service: Service,
    action: &'static str,
    input: Value,
}

impl Service {
    pub(crate) fn call(self, action: &'static str, input: Value) -> Call {
        Call {
            service: self,
            action,
            input,
        }
    }
}

impl Call {
    fn request(&self, region: &str) -> Request {
        let Service(name, protocol) = self.service;
        let request = Request::post(format!("aws://{name}/{region}")).credential("aws");
        match protocol {
            Protocol::Query(version) => {
                request.form(&query::fields(self.action, version, &self.input))
            }
            Protocol::Json(prefix, version) => Request {
                body: self.input.to_string().into_bytes(),
                ..request
            }
            .header("content-type", &format!("application/x-amz-json-{version}"))
            .header("x-amz-target", &format!("{prefix}.{}", self.action)),
        }
    }

    fn read(&self, response: Response) -> Reply {
        let body = match self.service.1 {
            Protocol::Query(_) => xml::parse(&response.body),
            Protocol::Json(..) => response.json(),
        };
        if !(200..300).contains(&response.status) {
            let action = format!("{}:{}", self.service.0, self.action);
            return Err(Failure::read(&action, response, &body.unwrap_or_default()));
        }
        let mut body = body?;
        // All but EC2 wrap their result.
        Ok(match body.get_mut(format!("{}Result", self.action)) {
            Some(result) => result.take(),
            None => body,
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Api<'a> {
    pub(crate) host: &'a dyn Host,
    pub(crate) region: &'a str,
}

impl<'a> Api<'a> {
    pub(crate) fn of(cluster: &'a Cluster<Aws>) -> Self {
        Self {
            host: cluster.host,
            region: &cluster.provider.region,
        }
    }

    /// Sends them at once, and answers in their order.
    pub(crate) fn send_all(&self, calls: &[Call]) -> Vec<Reply> {
        let requests: Vec<_> = calls.iter().map(|call| call.request(self.region)).collect();
        let responses = self.host.send(&requests).into_iter();
        (calls.iter().zip(responses))
            .map(|(call, response)| call.read(response?))
            .collect()
    }

    pub(crate) fn send(&self, call: Call) -> Reply {
        let reply = self.send_all(&[call]).pop();
        reply.expect("the host answers each request")
    }

    /// The items under `key` of every page of an EC2 list.
    pub(crate) fn list(&self, action: &'static str, input: Value, key: &str) -> Reply<Vec<Value>> {
        let (mut call, mut all, mut tokens) =
            (EC2.call(action, input), Vec::new(), BTreeSet::new());
        loop {
            let page = self.send(call.clone())?;
            // Taking some other document for an empty list would lose track of instances.
            if page.get(key).is_none() && page.get("RequestId").is_none() {
                let message = format!("the reply to `ec2:{action}` is not EC2's");
                return Err(Error::new(ErrorKind::Other, message).into());
            }
            all.extend_from_slice(items(&page[key]));
            match text(&page["NextToken"]) {
                "" => return Ok(all),
                token if tokens.insert(token.to_owned()) => call.input["NextToken"] = token.into(),
                _ => {
                    let message = format!("the pages of `ec2:{action}` go round in a circle");
                    return Err(Error::new(ErrorKind::Other, message).into());
                }
            }
        }
    }

    pub(crate) fn warn(&self, message: &str) {
        self.host.log(Level::Warning, message);
    }
}

/// One filter of an EC2 list, which matches these values exactly.
pub(crate) fn filter(name: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> Value {
    let escape = |value: &str| {
        let value = value.replace('\\', r"\\");
        value.replace('*', r"\*").replace('?', r"\?")
    };
    let values: Vec<_> = values
        .into_iter()
        .map(|value| escape(value.as_ref()))
        .collect();
    json!({"Name": name, "Value": values})
}

pub(crate) fn tag_list<'a>(tags: impl IntoIterator<Item = (&'a str, &'a str)>) -> Value {
    let entry = |(key, value)| json!({"Key": key, "Value": value});
    tags.into_iter().map(entry).collect()
}

/// The value of a tag on anything that EC2 lists.
pub(crate) fn tag_of<'a>(listed: &'a Value, key: &str) -> Option<&'a str> {
    let tag = items(&listed["TagSet"])
        .iter()
        .find(|tag| tag["Key"] == key)?;
    Some(text(&tag["Value"]))
}

/// XML has only text, and YAML has booleans.
pub(crate) fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.parse().ok())
}

pub(crate) fn number(value: &Value) -> Option<i64> {
    let typed = value.as_f64().map(|number| number as i64);
    typed.or_else(|| value.as_str()?.parse().ok())
}

pub(crate) fn is_passing(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Throttled | ErrorKind::Transient)
}

pub(crate) fn digest(text: &str) -> String {
    HEXLOWER.encode(&Sha256::digest(text)[..16])
}
