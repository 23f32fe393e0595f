-- A text that only the right key opens.
CREATE TABLE key_check (sealed TEXT NOT NULL) STRICT;

-- `audit_after` keeps a tenant from reading the log of an earlier one of its name.
CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    policy TEXT NOT NULL,
    audit_after INTEGER NOT NULL
) STRICT;

CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    token TEXT NOT NULL
) STRICT;

-- `request` is encrypted, and null once the operation has ended. `starts` counts the servers that have run it.
CREATE TABLE operations (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL,
    cluster TEXT NOT NULL,
    idempotency_key TEXT,
    digest TEXT NOT NULL,
    request TEXT,
    starts INTEGER NOT NULL DEFAULT 0,
    operation TEXT NOT NULL,
    events TEXT NOT NULL DEFAULT '[]',
    UNIQUE (tenant, idempotency_key)
) STRICT;
CREATE INDEX operations_by_cluster ON operations (tenant, cluster, number);

CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    time TEXT NOT NULL,
    tenant TEXT,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    outcome TEXT NOT NULL,
    detail TEXT NOT NULL
) STRICT;
CREATE INDEX audit_by_tenant ON audit (tenant, id);
CREATE TRIGGER audit_is_not_changed BEFORE UPDATE ON audit BEGIN SELECT raise(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER audit_is_not_cut BEFORE DELETE ON audit BEGIN SELECT raise(ABORT, 'the audit log is append-only'); END;
