//! The OpenAPI document, from the table of routes.

use raylift_core::api::server::Failed;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::guard::RouteAccess;

pub fn openapi() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut schemas, mut paths) = (settings.into_generator(), Map::new());
    let failure = json!({"description": "A refusal or a failure", "content": {"application/json": {"schema": schemas.subschema_for::<Failed>()}}});
    for route in super::routes() {
        let ([mut operation, mut responses], path) = (
            route.handler.1.map(|describe| describe(&mut schemas)),
            route.path.replace("{*", "{"),
        );
        let names = path
            .split('/')
            .filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let mut parameters: Vec<_> = names
            .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}))
            .collect();
        parameters.extend(
            operation["parameters"]
                .as_array()
                .cloned()
                .unwrap_or_default(),
        );
        if responses.get("202").is_some() {
            let description = "A repeat with the same key gives the first request's operation.";
            parameters.push(json!({"name": "Idempotency-Key", "in": "header", "description": description, "schema": {"type": "string", "maxLength": 200}}));
        }
        responses["default"] = json!({"$ref": "#/components/responses/Failure"});
        (operation["operationId"], operation["summary"]) = (json!(route.id), json!(route.summary));
        (operation["parameters"], operation["responses"]) = (json!(parameters), responses);
        match route.access {
            RouteAccess::Anyone => operation["security"] = json!([]),
            RouteAccess::Token(role) => operation["x-least-role"] = json!(role),
        }
        paths.entry(path).or_insert(json!({}))[route.method.as_str().to_lowercase()] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "raylift", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": {"Failure": failure},
            "schemas": schemas.take_definitions(true),
        },
    })
}
