//! How a user writes an OAuth2 client.

use serde_json::Value;

pub const OAUTH2_FORMS: &str = "write `{client_id: ID, client_secret: SECRET}`, or `ID:SECRET`";

/// The id and the secret. The error quotes neither.
pub fn oauth2_client(given: &Value) -> Result<[String; 2], String> {
    if let Some((id, secret)) = given.as_str().and_then(|text| text.split_once(':')) {
        return Ok([id.into(), secret.into()]);
    }
    let entries = given
        .as_object()
        .ok_or("it is not a client's id and secret")?;
    let [id, secret] = ["client_id", "client_secret"].map(|key| match entries.get(key) {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Number(number)) if key == "client_id" => Ok(number.to_string()),
        Some(_) => Err(format!("its `{key}` is not text")),
        None => Err(format!("it has no `{key}`")),
    });
    let client = [id?, secret?];
    (entries.len() == 2)
        .then_some(client)
        .ok_or("it has other keys than `client_id` and `client_secret`".into())
}

#[test]
fn a_client_is_a_mapping_or_a_pair() {
    let read = |json: &str| oauth2_client(&serde_json::from_str(json).unwrap());
    assert_eq!(read(r#""a:b:c""#).unwrap(), ["a", "b:c"]);
    assert_eq!(
        read(r#"{"client_id": 7, "client_secret": "b"}"#).unwrap(),
        ["7", "b"]
    );
    assert_eq!(
        read(r#"{"client_id": 7, "clientsecret": "b"}"#).unwrap_err(),
        "it has no `client_secret`"
    );
}
