//! What a route takes and gives. Each type reads or writes itself, and says so in OpenAPI's terms.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use raylift_core::api::server::{Failed, Operation, Page};
use raylift_core::api::{Error, ErrorKind, Result};
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::listen::TIMEOUT;

/// A cluster file of 1 MiB, escaped, with its variables.
const MAX_JSON_BYTES: u64 = 4 << 20;
const SLOWEST_BYTES_A_SECOND: f64 = 32_768.0;

#[derive(Debug)]
pub(super) struct ApiError {
    pub(super) status: StatusCode,
    pub(super) error: Error,
}

pub(super) type ApiResult<T> = Result<T, ApiError>;

impl ApiError {
    pub(super) fn new(status: StatusCode, kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            status,
            error: Error::new(kind, message),
        }
    }

    pub(super) fn usage(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, ErrorKind::Usage, message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::Usage | ErrorKind::InvalidConfig => StatusCode::BAD_REQUEST,
            ErrorKind::Denied | ErrorKind::Quota => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict | ErrorKind::Cancelled => StatusCode::CONFLICT,
            ErrorKind::Throttled => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Plugin => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::Local => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self { status, error }
    }
}

impl From<std::io::Error> for ApiError {
    fn from(error: std::io::Error) -> Self {
        Error::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let more = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (
            self.status,
            more,
            Json(Failed { error: self.error }).respond(),
        )
            .into_response()
    }
}

/// A body of at most `limit` bytes that keeps coming, once it has had `grace`.
pub(super) fn steady(
    body: Body,
    limit: u64,
    grace: Duration,
) -> impl Stream<Item = ApiResult<Bytes>> + Send + Unpin {
    let announced = hyper::body::Body::size_hint(&body).lower();
    let next = move |(mut body, start, bytes): (axum::body::BodyDataStream, Instant, u64)| async move {
        let large = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                ErrorKind::Usage,
                format!("the body is larger than the limit of {} MiB", limit >> 20),
            )
        };
        if announced > limit {
            return Err(large());
        }
        match timeout_at(
            start + grace + Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_A_SECOND),
            body.next(),
        )
        .await
        {
            Err(_) => Err(ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                ErrorKind::Usage,
                "the body comes too slowly",
            )),
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) => Err(ApiError::usage("the body broke off")),
            Ok(Some(Ok(chunk))) if bytes + chunk.len() as u64 > limit => Err(large()),
            Ok(Some(Ok(chunk))) => Ok(Some((
                chunk.clone(),
                (body, start, bytes + chunk.len() as u64),
            ))),
        }
    };
    Box::pin(stream::try_unfold(
        (body.into_data_stream(), Instant::now(), 0),
        next,
    ))
}

pub(super) async fn whole(body: Body, limit: u64) -> ApiResult<Vec<u8>> {
    steady(body, limit, TIMEOUT)
        .map_ok(Vec::from)
        .try_concat()
        .await
}

pub(super) trait Input: Sized + Send + 'static {
    fn read(request: Request) -> impl Future<Output = ApiResult<Self>> + Send;
    /// Keys of an OpenAPI operation.
    fn describe(_: &mut SchemaGenerator) -> Value {
        json!({})
    }
}

pub(super) trait Responder {
    fn respond(self) -> Response;
    /// OpenAPI responses, by status.
    fn describe(schemas: &mut SchemaGenerator) -> Value;
}

fn described(status: &str, kind: &str, schema: impl Serialize) -> Value {
    json!({status: {"description": "Success", "content": {kind: {"schema": schema}}}})
}

impl Input for () {
    async fn read(_: Request) -> ApiResult<Self> {
        Ok(())
    }
}

pub(super) struct Query<T>(pub(super) T);

impl<T: DeserializeOwned> Query<T> {
    fn of(request: &Request) -> ApiResult<Self> {
        let read = serde_urlencoded::from_str(request.uri().query().unwrap_or_default());
        read.map(Self)
            .map_err(|error| ApiError::usage(format!("the query is wrong: {error}")))
    }
}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Input for Query<T> {
    async fn read(request: Request) -> ApiResult<Self> {
        Self::of(&request)
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        let parameter = |(name, schema): (&String, &Value)| {
            // What is left out of a query is not null.
            let mut schema = schema.clone();
            schema["type"] = schema["type"].get(0).unwrap_or(&schema["type"]).clone();
            schema.as_object_mut().map(|keys| keys.remove("default"));
            json!({"name": name, "in": "query", "schema": schema})
        };
        json!({"parameters": T::json_schema(schemas).as_value()["properties"].as_object().into_iter().flatten().map(parameter).collect::<Vec<_>>()})
    }
}

/// A query, and bytes that the route reads itself.
pub(super) struct UploadBody<T>(pub(super) T, pub(super) Body);

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Input for UploadBody<T> {
    async fn read(request: Request) -> ApiResult<Self> {
        Ok(Self(Query::of(&request)?.0, request.into_body()))
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        let mut keys = <Query<T> as Input>::describe(schemas);
        keys["requestBody"] = json!({"required": true, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}});
        keys
    }
}

impl Input for Request {
    async fn read(request: Request) -> ApiResult<Self> {
        Ok(request)
    }
}

pub(super) struct Json<T>(pub(super) T);

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Input for Json<T> {
    async fn read(request: Request) -> ApiResult<Self> {
        let bytes = whole(request.into_body(), MAX_JSON_BYTES).await?;
        let value: Value = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes })
            .map_err(|error| {
                ApiError::usage(format!(
                    "the body is not JSON, at line {} column {}",
                    error.line(),
                    error.column()
                ))
            })?;
        serde_path_to_error::deserialize(value)
            .map(Self)
            .map_err(|error| {
                // A value may be a secret in the wrong place, so only what was expected is said.
                let said = error.inner().to_string();
                let said = said
                    .split_once(", expected")
                    .filter(|_| said.starts_with("invalid"))
                    .map_or(said.clone(), |(_, wanted)| format!("expected{wanted}"));
                ApiError::usage(raylift_core::text::shorten(
                    &format!("the body is wrong at `{}`: {said}", error.path()),
                    500,
                ))
            })
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        json!({"requestBody": {"content": {"application/json": {"schema": schemas.subschema_for::<T>()}}}})
    }
}

impl<Q, T> Input for (Query<Q>, Json<T>)
where
    Q: DeserializeOwned + JsonSchema + Send + 'static,
    T: DeserializeOwned + JsonSchema + Send + 'static,
{
    async fn read(request: Request) -> ApiResult<Self> {
        let query = Query::of(&request)?;
        Ok((query, Json::read(request).await?))
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        let mut keys = <Query<Q> as Input>::describe(schemas);
        keys["requestBody"] = <Json<T> as Input>::describe(schemas)["requestBody"].take();
        keys
    }
}

impl<T: Serialize + JsonSchema> Responder for Json<T> {
    fn respond(self) -> Response {
        (
            [(header::CONTENT_TYPE, "application/json")],
            serde_json::to_vec(&self.0).expect("results have only text keys"),
        )
            .into_response()
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        described("200", "application/json", schemas.subschema_for::<T>())
    }
}

pub(super) struct Accepted(pub(super) Operation);

impl Responder for Accepted {
    fn respond(self) -> Response {
        (StatusCode::ACCEPTED, Json(self.0).respond()).into_response()
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        described(
            "202",
            "application/json",
            schemas.subschema_for::<Operation>(),
        )
    }
}

/// A line of JSON for each event.
pub(super) struct Lines(Body);

impl Lines {
    pub(super) fn of(lines: impl Stream<Item = String> + Send + 'static) -> Self {
        Self(Body::from_stream(
            lines.map(|line| Ok::<_, std::convert::Infallible>(line + "\n")),
        ))
    }
}

impl Responder for Lines {
    fn respond(self) -> Response {
        // The last is for nginx, which would hold the lines back.
        (
            [
                ("content-type", "application/x-ndjson"),
                ("x-accel-buffering", "no"),
            ],
            self.0,
        )
            .into_response()
    }

    fn describe(_: &mut SchemaGenerator) -> Value {
        described("200", "application/x-ndjson", json!({}))
    }
}

/// `held` lives until the file has been sent.
pub(super) fn send_file(file: std::fs::File, held: impl Send + 'static) -> ApiResult<Response> {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, file.metadata()?.len().to_string()),
    ];
    let chunks = stream::try_unfold(
        (tokio::fs::File::from_std(file), held),
        |(mut file, held)| async {
            let mut chunk = Vec::with_capacity(1 << 16);
            let length = tokio::io::AsyncReadExt::read_buf(&mut file, &mut chunk).await?;
            std::io::Result::Ok((length > 0).then_some((chunk, (file, held))))
        },
    );
    Ok((headers, Body::from_stream(chunks)).into_response())
}

/// What is not the API's own JSON.
impl Responder for Response {
    fn respond(self) -> Response {
        self
    }

    fn describe(_: &mut SchemaGenerator) -> Value {
        described("200", "*/*", json!({}))
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Paging {
    /// By default, 100.
    #[schemars(range(min = 1, max = 1000))]
    pub(super) limit: Option<u32>,
    /// The `next` of the page before.
    pub(super) after: Option<String>,
}

impl Paging {
    pub(super) fn limit(&self) -> ApiResult<u32> {
        Some(self.limit.unwrap_or(100))
            .filter(|limit| (1..=1000).contains(limit))
            .ok_or_else(|| ApiError::usage("`limit` must be from 1 to 1000"))
    }

    /// For a list that goes by falling numbers.
    pub(super) fn before(&self) -> ApiResult<i64> {
        self.after.as_ref().map_or(Ok(i64::MAX), |after| {
            after
                .parse()
                .map_err(|_| ApiError::usage("`after` must be the `next` of a page"))
        })
    }

    /// A page of what is in the order of its keys.
    pub(super) fn of<T>(
        &self,
        all: impl IntoIterator<Item = T>,
        key: impl Fn(&T) -> String,
    ) -> ApiResult<Page<T>> {
        let rest = all
            .into_iter()
            .map(|item| (key(&item), item))
            .filter(|(key, _)| self.after.as_ref().is_none_or(|after| key > after));
        Ok(Page::of(
            rest.take(self.limit()? as usize + 1).collect(),
            self.limit()?,
        ))
    }
}
