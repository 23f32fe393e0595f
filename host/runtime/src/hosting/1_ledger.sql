-- A time in which a cluster had one owner and counted as one `usage`. Times are seconds since 1970.
CREATE TABLE spans (
    cluster TEXT NOT NULL,
    owner TEXT,
    created REAL NOT NULL,
    began REAL NOT NULL,
    ended REAL,
    usage TEXT NOT NULL
) STRICT;
CREATE INDEX spans_by_cluster ON spans (cluster, ended);
CREATE INDEX spans_by_end ON spans (ended);

-- The machines that a tenant's own plugin was asked to run, and has not been asked to delete or power off.
CREATE TABLE requested (
    cluster TEXT NOT NULL,
    location TEXT NOT NULL,
    slot TEXT NOT NULL,
    machine TEXT NOT NULL,
    PRIMARY KEY (cluster, location, slot)
) STRICT;
