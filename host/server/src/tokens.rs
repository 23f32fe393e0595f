//! Tokens. They are random, so a plain hash keeps them from whoever reads the database.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use raylift_core::hash::sha256_hex;
use raylift_runtime::{Error, ErrorKind, Result, files, lock, random_hex};
use serde_json::json;

use crate::database::{Database, from_json};
use crate::wire::{NewToken, Role, Token, TokenRequest};
use crate::{Server, TOKEN_FILE, now, timestamp};

const DAY_S: u32 = 24 * 3600;
const LONGEST_S: u32 = 366 * DAY_S;
/// Of one tenant, with those that have ended in the last 30 days.
const MAX_TOKENS: usize = 10_000;
/// Of the token that the server writes to its directory.
const OWN_NAME: &str = "operator";

/// By hash.
pub(crate) struct Tokens(Mutex<HashMap<String, Token>>);

impl Token {
    pub(crate) fn actor(&self) -> String {
        format!("{} ({})", self.name, self.id)
    }

    fn is_live(&self) -> bool {
        self.revoked.is_none() && self.expires > now()
    }
}

impl Tokens {
    pub(crate) async fn load(database: &Database) -> Result<Self> {
        let long_ago = timestamp(SystemTime::now() - Duration::from_secs((30 * DAY_S).into()));
        let read = database.run(|db| {
            db.execute("DELETE FROM tokens WHERE coalesce(token ->> 'revoked', token ->> 'expires') < ?", [long_ago])?;
            db.prepare("SELECT hash, token FROM tokens")?
                .query_map([], |row| Ok((row.get(0)?, from_json(row, 1)?)))?
                .collect()
        });
        Ok(Self(Mutex::new(read.await?)))
    }

    /// The error has the token, where it is one that has ended.
    pub(crate) fn check(&self, secret: &str) -> Result<Token, (Error, Option<Box<Token>>)> {
        let found = lock(&self.0).get(&sha256_hex(secret)).cloned();
        let why = match &found {
            Some(token) if token.is_live() => return Ok(token.clone()),
            Some(Token { revoked: Some(time), .. }) => format!("the token was revoked at {time}"),
            Some(token) => format!("the token expired at {}", token.expires),
            None => "the server knows no such token".into(),
        };
        Err((
            Error::new(ErrorKind::Denied, why).hint("ask an admin for a token, and run `raylift login`"),
            found.map(Box::new),
        ))
    }

    pub(crate) fn is_live(&self, id: &str) -> bool {
        lock(&self.0).values().any(|token| token.id == id && token.is_live())
    }

    /// By id.
    pub(crate) fn of(&self, tenant: Option<&str>) -> Vec<Token> {
        let mut tokens: Vec<_> =
            lock(&self.0).values().filter(|token| token.tenant.as_deref() == tenant).cloned().collect();
        tokens.sort_by(|one, other| one.id.cmp(&other.id));
        tokens
    }

    pub(crate) fn forget(&self, tenant: &str) {
        lock(&self.0).retain(|_, token| token.tenant.as_deref() != Some(tenant));
    }
}

impl Server {
    async fn store_token(&self, hash: String, token: &Token) -> Result<()> {
        let row = [hash.clone(), json!(token).to_string()];
        self.database.run(|db| db.execute("INSERT OR REPLACE INTO tokens VALUES (?, ?)", row)).await?;
        lock(&self.tokens.0).insert(hash, token.clone());
        Ok(())
    }

    pub(crate) async fn make_token(&self, tenant: Option<&str>, request: TokenRequest) -> Result<NewToken> {
        let (TokenRequest { name, role, .. }, lifetime) = (&request, request.lifetime_s.unwrap_or(90 * DAY_S));
        let problem = match () {
            () if !(1..=100).contains(&name.chars().count())
                || *name != raylift_core::text::neutralise(name).replace('\n', "") =>
            {
                "a token's name is one line of 1 to 100 characters"
            }
            () if !(1..=LONGEST_S).contains(&lifetime) => "a token lasts from a second to 366 days",
            () if tenant.is_some() && *role == Role::Operator => {
                "an operator's token is for the whole server; the highest role in a tenant is `admin`"
            }
            () if tenant.is_none() && *role != Role::Operator => {
                "a token of that role is for one tenant, which `--tenant` names"
            }
            () if self.tokens.of(tenant).len() >= MAX_TOKENS => "the tenant has too many tokens",
            () => {
                let (secret, expires) = (
                    format!("rl_{}", random_hex::<32>()),
                    timestamp(SystemTime::now() + Duration::from_secs(lifetime.into())),
                );
                let token = Token {
                    id: random_hex::<6>(),
                    name: name.clone(),
                    tenant: tenant.map(str::to_owned),
                    role: *role,
                    expires,
                    revoked: None,
                };
                return self.store_token(sha256_hex(&secret), &token).await.map(|()| NewToken { token, secret });
            }
        };
        Err(Error::new(ErrorKind::Usage, problem))
    }

    pub(crate) async fn revoke_token(&self, tenant: Option<&str>, id: &str) -> Result<Token> {
        let found = lock(&self.tokens.0)
            .iter()
            .find(|(_, token)| token.id == id && token.tenant.as_deref() == tenant)
            .map(|(hash, token)| (hash.clone(), token.clone()));
        let (hash, mut token) = found.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "there is no token with that id").hint("`raylift token list` shows the ids")
        })?;
        token.revoked.get_or_insert_with(now);
        self.store_token(hash, &token).await.map(|()| token)
    }

    /// Whoever can read the server's directory is its operator.
    pub(crate) async fn ensure_operator(&self) -> Result<()> {
        let (path, tokens) = (self.options.directory.join(TOKEN_FILE), self.tokens.of(None));
        if self.options.new_operator_token || !tokens.iter().any(Token::is_live) {
            let made = self
                .make_token(
                    None,
                    TokenRequest { name: OWN_NAME.into(), role: Role::Operator, lifetime_s: Some(LONGEST_S) },
                )
                .await?;
            files::write_private(&path, format!("{}\n", made.secret).as_bytes())?;
            self.database.audit(None, "the server", "token.create", &made.token.id, "done", "operator").await?;
            for lost in tokens.iter().filter(|token| token.name == OWN_NAME && token.is_live()) {
                self.revoke_token(None, &lost.id).await?;
                self.database.audit(None, "the server", "token.revoke", &lost.id, "done", OWN_NAME).await?;
            }
            tracing::info!(path = %path.display(), "wrote a token for the operator");
        }
        Ok(())
    }
}
