//! Tokens. They are random, so a plain hash keeps them from whoever reads the database.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use raylift_core::api::server::{NewToken, Role, Token, TokenRequest};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_sys::database::from_json;
use raylift_sys::{files, lock, random_hex};
use serde_json::json;

use crate::database::Database;
use crate::options::ServerOptions;
use crate::time::{now, timestamp};

const DAY_S: u32 = 24 * 3600;
const LONGEST_S: u32 = 366 * DAY_S;
/// Of one tenant, with those that have ended in the last 30 days.
const MAX_TOKENS: usize = 10_000;
/// So that no user can take all of those.
const MAX_OF_A_USER: usize = 100;
/// Beyond these, a new session ends its user's oldest.
const MAX_SESSIONS: usize = 50;
/// Of the token that the server writes to its directory.
const OWN_NAME: &str = "operator";

const TOKEN_FILE: &str = "operator-token";

/// Who is asking. A token makes one.
#[derive(Clone)]
pub(crate) struct Principal {
    /// None for an operator.
    pub(crate) tenant: Option<String>,
    /// As the audit log names them.
    pub(crate) user: String,
    /// The user or service account that owns what they launch.
    pub(crate) account: String,
    pub(crate) role: Role,
    /// Their streams and links end with it.
    pub(crate) token_id: String,
}

impl Principal {
    /// For what only its owner or an admin may end or answer.
    pub(crate) fn check_owns(&self, what: &str, owner: Option<&str>) -> Result<()> {
        match owner.filter(|owner| *owner != self.account && self.role < Role::Admin) {
            Some(owner) => Err(Error::new(
                ErrorKind::Denied,
                format!("the {what} belongs to `{owner}`"),
            )
            .hint("ask them, or an admin")),
            None => Ok(()),
        }
    }
}

impl From<&Token> for Principal {
    fn from(token: &Token) -> Self {
        Self {
            tenant: token.tenant.clone(),
            user: token.actor(),
            account: token.account().to_owned(),
            role: token.role,
            token_id: token.id.clone(),
        }
    }
}

pub(crate) struct Tokens {
    database: Database,
    by_hash: Mutex<HashMap<String, Token>>,
}

fn is_live(token: &Token) -> bool {
    token.revoked.is_none() && token.expires > now()
}

impl Tokens {
    pub(crate) async fn load(database: &Database) -> Result<Self> {
        let long_ago = timestamp(SystemTime::now() - Duration::from_secs((30 * DAY_S).into()));
        let read = database.run(|db| {
            db.execute(
                "DELETE FROM tokens WHERE coalesce(token ->> 'revoked', token ->> 'expires') < ?",
                [long_ago],
            )?;
            db.prepare("SELECT hash, token FROM tokens")?
                .query_map([], |row| Ok((row.get(0)?, from_json(row, 1)?)))?
                .collect()
        });
        Ok(Self {
            by_hash: Mutex::new(read.await?),
            database: database.clone(),
        })
    }

    /// The error has the token, where it is one that has ended.
    pub(crate) fn check(&self, secret: &str) -> Result<Token, (Error, Option<Box<Token>>)> {
        let found = lock(&self.by_hash).get(&sha256_hex(secret)).cloned();
        let why = match &found {
            Some(token) if is_live(token) => return Ok(token.clone()),
            Some(Token {
                revoked: Some(time),
                ..
            }) => format!("the token was revoked at {time}"),
            Some(token) if token.session => format!("the session expired at {}", token.expires),
            Some(token) => format!("the token expired at {}", token.expires),
            None => "the server knows no such token".into(),
        };
        let hint = match &found {
            Some(token) if token.session => "sign in again with `raylift login`",
            _ => "ask an admin for a token, and run `raylift login`",
        };
        Err((
            Error::new(ErrorKind::Denied, why).hint(hint),
            found.map(Box::new),
        ))
    }

    pub(crate) fn live(&self, id: &str) -> Option<Token> {
        lock(&self.by_hash)
            .values()
            .find(|token| token.id == id && is_live(token))
            .cloned()
    }

    /// By id, and without sessions.
    pub(crate) fn of(&self, tenant: Option<&str>) -> Vec<Token> {
        let mut tokens: Vec<_> = lock(&self.by_hash)
            .values()
            .filter(|token| token.tenant.as_deref() == tenant && !token.session)
            .cloned()
            .collect();
        tokens.sort_by(|one, other| one.id.cmp(&other.id));
        tokens
    }

    pub(crate) fn forget(&self, tenant: &str) {
        lock(&self.by_hash).retain(|_, token| token.tenant.as_deref() != Some(tenant));
    }

    async fn store_token(&self, hash: String, token: &Token) -> Result<()> {
        let row = [hash.clone(), json!(token).to_string()];
        self.database
            .run(|db| db.execute("INSERT OR REPLACE INTO tokens VALUES (?, ?)", row))
            .await?;
        lock(&self.by_hash).insert(hash, token.clone());
        Ok(())
    }

    async fn issue(&self, token: Token) -> Result<NewToken> {
        let secret = format!("rl_{}", random_hex::<32>());
        self.store_token(sha256_hex(&secret), &token).await?;
        Ok(NewToken { token, secret })
    }

    /// Its own role and tenant mean nothing, since each request takes its user's.
    pub(crate) async fn make_session(&self, user: &str, expires: String) -> Result<NewToken> {
        let mut own: Vec<_> = lock(&self.by_hash)
            .iter()
            .filter(|(_, token)| token.session && token.account() == user)
            .map(|(hash, token)| (is_live(token), token.expires.clone(), hash.clone()))
            .collect();
        own.sort();
        for (_, _, hash) in own.into_iter().rev().skip(MAX_SESSIONS - 1) {
            lock(&self.by_hash).remove(&hash);
            self.database
                .run(|db| db.execute("DELETE FROM tokens WHERE hash = ?", [hash]))
                .await?;
        }
        let token = Token {
            id: random_hex::<6>(),
            name: user.to_owned(),
            user: Some(user.to_owned()),
            made_by: None,
            session: true,
            roles: Default::default(),
            tenant: None,
            role: Role::Viewer,
            expires,
            revoked: None,
        };
        self.issue(token).await
    }

    pub(crate) async fn revoke_all(&self, is_chosen: impl Fn(&Token) -> bool) -> Result<()> {
        let chosen: Vec<_> = lock(&self.by_hash)
            .iter()
            .filter(|(_, token)| is_live(token) && is_chosen(token))
            .map(|(hash, token)| (hash.clone(), token.clone()))
            .collect();
        for (hash, token) in chosen {
            self.store_token(
                hash,
                &Token {
                    revoked: Some(now()),
                    ..token
                },
            )
            .await?;
        }
        Ok(())
    }

    pub(crate) async fn make_token(
        &self,
        tenant: Option<&str>,
        request: TokenRequest,
        made_by: Option<&str>,
    ) -> Result<NewToken> {
        let (TokenRequest { name, role, .. }, lifetime) =
            (&request, request.lifetime_s.unwrap_or(90 * DAY_S));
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
            () if request.user.is_some()
                && self
                    .of(tenant)
                    .iter()
                    .filter(|token| token.user == request.user)
                    .count()
                    >= MAX_OF_A_USER =>
            {
                "the user has too many tokens"
            }
            () if self.of(tenant).len() >= MAX_TOKENS => "the tenant has too many tokens",
            () => {
                let expires = timestamp(SystemTime::now() + Duration::from_secs(lifetime.into()));
                let token = Token {
                    id: random_hex::<6>(),
                    name: name.clone(),
                    user: request.user.clone(),
                    made_by: made_by.map(str::to_owned),
                    session: false,
                    roles: Default::default(),
                    tenant: tenant.map(str::to_owned),
                    role: *role,
                    expires,
                    revoked: None,
                };
                return self.issue(token).await;
            }
        };
        Err(Error::new(ErrorKind::Usage, problem))
    }

    pub(crate) async fn revoke_token(&self, tenant: Option<&str>, id: &str) -> Result<Token> {
        let found = lock(&self.by_hash)
            .iter()
            .find(|(_, token)| token.id == id && token.tenant.as_deref() == tenant)
            .map(|(hash, token)| (hash.clone(), token.clone()));
        let (hash, mut token) = found.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "there is no token with that id")
                .hint("`raylift token list` shows the ids")
        })?;
        token.revoked.get_or_insert_with(now);
        self.store_token(hash, &token).await.map(|()| token)
    }

    /// Whoever can read the server's directory is its operator.
    pub(crate) async fn ensure_operator(&self, options: &ServerOptions) -> Result<()> {
        let (path, tokens) = (options.directory.join(TOKEN_FILE), self.of(None));
        if options.new_operator_token
            || !tokens
                .iter()
                .any(|token| token.user.is_none() && is_live(token))
        {
            let made = self
                .make_token(
                    None,
                    TokenRequest {
                        name: OWN_NAME.into(),
                        role: Role::Operator,
                        lifetime_s: Some(LONGEST_S),
                        user: None,
                    },
                    None,
                )
                .await?;
            files::write_private(&path, format!("{}\n", made.secret).as_bytes())?;
            self.database
                .audit(
                    None,
                    "the server",
                    "token.create",
                    &made.token.id,
                    "done",
                    "operator",
                )
                .await?;
            for lost in tokens
                .iter()
                .filter(|token| token.name == OWN_NAME && is_live(token))
            {
                self.revoke_token(None, &lost.id).await?;
                self.database
                    .audit(
                        None,
                        "the server",
                        "token.revoke",
                        &lost.id,
                        "done",
                        OWN_NAME,
                    )
                    .await?;
            }
            tracing::info!(path = %path.display(), "wrote a token for the operator");
        }
        Ok(())
    }
}
