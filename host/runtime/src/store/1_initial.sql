-- `spec` is the cluster as it was last launched, in JSON. A removed cluster keeps its row, so that
-- its name still finds its logs and a repeated `down`.
CREATE TABLE clusters (
    name TEXT PRIMARY KEY,
    spec TEXT NOT NULL,
    generation INTEGER NOT NULL DEFAULT 0,
    applied_digest TEXT NOT NULL DEFAULT '',
    removed INTEGER NOT NULL DEFAULT 0
) STRICT;

-- Every place in which the cluster may have machines. `vacated` means that one was seen empty.
CREATE TABLE locations (
    cluster TEXT NOT NULL,
    location TEXT NOT NULL,
    spec TEXT NOT NULL,
    vacated INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (cluster, location)
) STRICT;

-- Creates that were about to be sent, and whose machines have not been seen since.
CREATE TABLE intents (
    cluster TEXT NOT NULL,
    unit TEXT NOT NULL,
    key TEXT NOT NULL,
    PRIMARY KEY (cluster, unit)
) STRICT;

CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    cluster TEXT NOT NULL,
    time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')),
    event TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_cluster ON events (cluster, id);

CREATE TABLE plugin_state (
    cluster TEXT NOT NULL,
    plugin TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (cluster, plugin, key)
) STRICT;

-- On a server, what each cluster counts as against its tenant's limits.
CREATE TABLE holdings (
    cluster TEXT PRIMARY KEY,
    usage TEXT NOT NULL
) STRICT;
