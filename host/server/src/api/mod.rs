//! The HTTP API. One table makes the router, the guards and the OpenAPI document.

mod admin;
pub(crate) mod clusters;
mod document;
mod exec;
mod guard;
mod io;
mod isolation;
mod node_streams;
mod nodes;
mod operations;
mod pages;
mod people;
mod plugins;
mod ray;
mod runs;
mod sign_in;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use raylift_core::api::ErrorKind;
use raylift_core::api::server::Role::{Admin, Member, Operator, Viewer};

pub use self::document::openapi;
use self::guard::{ApiRoute, RouteAccess};
use self::io::ApiError;
pub(crate) use self::ray::router as ray_router;
use crate::state::Server;

/// `~` stands for `/v1/tenants/{tenant}`, under which a token of any other tenant is refused.
#[rustfmt::skip]
fn routes() -> Vec<ApiRoute> {
    use RouteAccess::{Anyone, Token};
    let route = ApiRoute::builder;
    vec![
        route("GET /healthz", Anyone, "server.health", "Whether the server can use its database").to(admin::health),
        route("GET /metrics", Anyone, "server.metrics", "Figures for Prometheus").to(admin::metrics),
        route("GET /v1/openapi.json", Anyone, "server.openapi", "This document").to(admin::openapi),
        route("GET /v1/me", Token(Viewer), "token.show", "The caller's own token").to(sign_in::me),
        route("DELETE /v1/me", Token(Viewer), "session.end", "End the caller's own session").to(sign_in::sign_out),
        route("GET /v1/sign-in", Anyone, "sign_in.methods", "Whether the server has single sign-on").to(sign_in::methods),
        route("POST /v1/sign-in/start", Anyone, "sign_in.start", "Begin to sign in with the identity provider").unaudited().to(sign_in::start),
        route("POST /v1/sign-in/finish", Anyone, "sign_in.finish", "Exchange the identity provider's answer for a session").unaudited().to(sign_in::finish),
        route("POST /v1/sign-in/approve", Token(Viewer), "session.approve", "Let the `raylift login` that shows this code have a session").to(sign_in::approve),
        route("POST /v1/sign-in/collect", Anyone, "sign_in.collect", "Collect the session for a code, which is 404 until it is approved").unaudited().to(sign_in::collect),
        route("GET /v1/users", Token(Operator), "user.all", "All users, and whether each is an operator").to(people::users),
        route("PUT /v1/users/{user}", Token(Operator), "user.admit", "Set whether a user is an operator, and undo their removal").to(people::set_user),
        route("DELETE /v1/users/{user}", Token(Operator), "user.dismiss", "Remove a user from every tenant, with their sessions and tokens").to(people::remove_user),
        route("GET /v1/usage", Token(Operator), "usage.all", "Cost and hours in a month, of all tenants").to(people::usage),
        route("GET /v1/backup", Token(Operator), "server.backup", "A backup, without the server's key").audited().to(admin::backup),
        route("GET /v1/audit", Token(Operator), "audit.all", "The whole audit log, the newest first").to(admin::audit),
        route("GET /v1/tokens", Token(Operator), "operator.list", "The operators' tokens").to(admin::tokens),
        route("POST /v1/tokens", Token(Operator), "operator.create", "Make a token for an operator").to(admin::make_token),
        route("DELETE /v1/tokens/{token}", Token(Operator), "operator.revoke", "Revoke an operator's token").to(admin::revoke_token),
        route("GET /v1/tenants", Token(Operator), "tenant.list", "The tenants").to(admin::tenants),
        route("PUT ~", Token(Operator), "tenant.set", "Make a tenant, or replace its policy").to(admin::set_tenant),
        route("DELETE ~", Token(Operator), "tenant.remove", "Remove a tenant that has no cluster").to(admin::remove_tenant),
        route("GET ~", Token(Viewer), "tenant.show", "A tenant's policy, usage and SSH key").to(admin::tenant),
        route("GET ~/audit", Token(Admin), "audit.list", "The tenant's audit log, the newest first").to(admin::audit),
        route("GET ~/tokens", Token(Admin), "token.list", "The tenant's tokens").to(admin::tokens),
        route("POST ~/tokens", Token(Admin), "token.create", "Make a token").to(admin::make_token),
        route("DELETE ~/tokens/{token}", Token(Admin), "token.revoke", "Revoke a token").to(admin::revoke_token),
        route("GET ~/my-tokens", Token(Viewer), "my_token.list", "The calling user's own tokens").to(people::my_tokens),
        route("POST ~/my-tokens", Token(Viewer), "my_token.create", "With a session, make a token that acts as its user").to(people::make_my_token),
        route("DELETE ~/my-tokens/{token}", Token(Viewer), "my_token.revoke", "Revoke one of the calling user's tokens").to(people::revoke_my_token),
        route("GET ~/users", Token(Admin), "user.list", "The tenant's users").to(people::users),
        route("PUT ~/users/{user}", Token(Admin), "user.set", "Give a user a role").to(people::set_user),
        route("DELETE ~/users/{user}", Token(Admin), "user.remove", "Remove a user from the tenant, with their tokens and open streams").to(people::remove_user),
        route("GET ~/usage", Token(Viewer), "usage.show", "Cost and hours in a month, and the budgets").to(people::usage),
        route("GET ~/overview", Token(Viewer), "cluster.overview", "All clusters with their owners, from the server's own records").to(clusters::overview),
        route("GET ~/secrets", Token(Member), "secret.list", "The names of the secrets; no route gives a value").to(admin::secrets),
        route("PUT ~/secrets/{secret}", Token(Admin), "secret.set", "Store a secret").to(admin::set_secret),
        route("DELETE ~/secrets/{secret}", Token(Admin), "secret.remove", "Remove a secret").to(admin::remove_secret),
        route("GET ~/plugins", Token(Viewer), "plugin.list", "The providers, with their permissions").to(plugins::list),
        route("POST ~/plugins", Token(Admin), "plugin.install", "Install a component, with the permissions that it requests and may have").to(plugins::install),
        route("GET ~/plugins/{plugin}", Token(Viewer), "plugin.inspect", "One provider").to(plugins::inspect),
        route("DELETE ~/plugins/{plugin}", Token(Admin), "plugin.remove", "Remove a plugin").to(plugins::remove),
        route("POST ~/plugins/{plugin}/grant", Token(Admin), "plugin.grant", "Give a plugin permissions").to(plugins::grant),
        route("POST ~/plugins/{plugin}/revoke", Token(Admin), "plugin.revoke", "Take permissions from a plugin").to(plugins::revoke),
        route("GET ~/uploads/{digest}", Token(Member), "upload.show", "Whether the server has an upload, which it then keeps for an hour").to(clusters::has_upload),
        route("PUT ~/uploads/{digest}", Token(Member), "upload.store", "Upload a mount, as a tar archive with one entry at its top").to(clusters::upload),
        route("POST ~/validate", Token(Member), "cluster.validate", "Check a cluster file").to(clusters::validate),
        route("GET ~/clusters", Token(Viewer), "cluster.list", "The clusters, as their providers see them now").to(clusters::list),
        route("GET ~/clusters/{cluster}", Token(Viewer), "cluster.status", "What is running, as the provider and Ray say it").to(clusters::status),
        route("POST ~/clusters/{cluster}/match", Token(Viewer), "cluster.match", "Whether it is the cluster that this file describes").unaudited().to(clusters::matches),
        route("GET ~/clusters/{cluster}/config", Token(Member), "cluster.config", "Its cluster file as it was last applied, with every default").to(clusters::config),
        route("GET ~/clusters/{cluster}/logs", Token(Viewer), "cluster.logs", "The output of each node's set-up").to(clusters::logs),
        route("GET ~/clusters/{cluster}/events", Token(Viewer), "cluster.events", "What its operations did, or its autoscaler").to(clusters::events),
        route("POST ~/clusters/{cluster}/up", Token(Member), "cluster.up", "Create or update it, or plan that").to(operations::up),
        route("POST ~/clusters/{cluster}/down", Token(Member), "cluster.down", "Remove it").to(operations::down),
        route("POST ~/clusters/{cluster}/stop", Token(Member), "cluster.stop", "Power it off").to(operations::stop),
        route("POST ~/clusters/{cluster}/start", Token(Member), "cluster.start", "Power it on").to(operations::start),
        route("POST ~/clusters/{cluster}/exec", Token(Member), "cluster.exec", "Run a command. The lines are `text` events, with `base64` too where the bytes are not UTF-8, and an `exit` for each node").to(exec::exec),
        route("POST ~/clusters/{cluster}/doctor", Token(Member), "cluster.doctor", "Check credentials and hosts, and create nothing").unaudited().to(clusters::doctor),
        route("PUT ~/clusters/{cluster}/resource-request", Token(Member), "cluster.request_resources", "Keep it large enough for these bundles").to(nodes::request_resources),
        route("POST ~/clusters/{cluster}/ray-client", Token(Member), "cluster.ray_client", "The port, token and certificates for `ray.init()`").to(nodes::ray_client),
        route("GET ~/clusters/{cluster}/access", Token(Member), "cluster.access", "What a client needs to copy files. It fails where the provider gives no access to the nodes").to(nodes::access),
        route("GET ~/clusters/{cluster}/nodes", Token(Member), "node.list", "Its nodes, and how commands run on each").to(nodes::list),
        route("GET ~/clusters/{cluster}/nodes/{node}/connect", Token(Member), "node.connect", "A WebSocket to a command or a port of the node, for raylift's own client").audited().to(node_streams::connect),
        route("POST ~/clusters/{cluster}/nodes/{node}/kill", Token(Member), "node.kill", "Stop Ray on a worker, or terminate its machine").to(nodes::kill),
        route("POST ~/clusters/{cluster}/dashboard", Token(Member), "cluster.dashboard", "A link to Ray's dashboard, for a browser").to(ray::link),
        route("GET ~/clusters/{cluster}/ray/{*path}", Token(Member), "ray.get", "Ray's own API, such as `api/jobs/`").to(ray::relay),
        route("POST ~/clusters/{cluster}/ray/{*path}", Token(Member), "ray.post", "Ray's own API").to(ray::relay),
        route("PUT ~/clusters/{cluster}/ray/{*path}", Token(Member), "ray.put", "Ray's own API").to(ray::relay),
        route("DELETE ~/clusters/{cluster}/ray/{*path}", Token(Member), "ray.delete", "Ray's own API").to(ray::relay),
        route("GET ~/clusters/{cluster}/past-jobs", Token(Member), "job.past", "The jobs that its autoscaler has noted, which Ray may have forgotten").to(clusters::past_jobs),
        route("GET ~/clusters/{cluster}/past-jobs/{job}/log", Token(Member), "job.past_log", "The end of such a job's log").to(clusters::past_job_log),
        route("POST ~/runs", Token(Member), "run.start", "Start a run, or plan one").to(runs::start),
        route("GET ~/runs", Token(Member), "run.list", "The runs, the oldest first").to(runs::list),
        route("GET ~/runs/{run}", Token(Member), "run.show", "One run").to(runs::show),
        route("DELETE ~/runs/{run}", Token(Admin), "run.remove", "Delete its record, its log and its files").to(runs::remove),
        route("GET ~/runs/{run}/output", Token(Member), "run.output", "The next part of its log and its events").to(runs::output),
        route("GET ~/runs/{run}/files", Token(Member), "run.files", "Its stored files, as tar archives one after the other").to(runs::files),
        route("POST ~/runs/{run}/files/confirm", Token(Member), "run.confirm_download", "Confirm that its files are downloaded, so that its record may expire").to(runs::confirm_download),
        route("POST ~/runs/{run}/cancel", Token(Member), "run.cancel", "Stop its job, store its results and remove its cluster").to(runs::cancel),
        route("GET ~/operations", Token(Viewer), "operation.list", "The operations, the newest first").to(operations::list),
        route("GET ~/operations/{operation}", Token(Viewer), "operation.show", "One operation").to(operations::show),
        route("GET ~/operations/{operation}/events", Token(Viewer), "operation.follow", "Its events as they come, and then `end` with the operation").to(operations::follow),
        route("POST ~/operations/{operation}/answer", Token(Member), "operation.answer", "Answer its question").to(operations::answer),
        route("POST ~/operations/{operation}/cancel", Token(Member), "operation.cancel", "End it where it is").to(operations::cancel),
    ]
}

pub(crate) fn router(server: &Arc<Server>) -> Router {
    let add = |router: Router, route: ApiRoute| {
        let (path, filter) = (
            route.path.clone(),
            route
                .method
                .clone()
                .try_into()
                .expect("the method is a usual one"),
        );
        let (server, route) = (server.clone(), Arc::new(route));
        router.route(
            &path,
            axum::routing::on(filter, move |request: Request| {
                guard::answer(server, route, request)
            }),
        )
    };
    let refusal = |status, message| {
        move |_: Method| {
            std::future::ready(ApiError::new(status, ErrorKind::Usage, message).into_response())
        }
    };
    (routes().into_iter().fold(pages::router(), add))
        .fallback(refusal(
            StatusCode::NOT_FOUND,
            "the API has no such path; `/v1/openapi.json` lists them",
        ))
        .method_not_allowed_fallback(refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            "that path takes other methods",
        ))
}
