-- For SQLite as it stands, and for PostgreSQL with wider integers and no `STRICT`.

-- One row, which every transaction writes first.
CREATE TABLE store (
    version INTEGER NOT NULL,
    -- Of the one coordinator that may write.
    epoch INTEGER NOT NULL,
    -- The highest sequences so far, which are never used twice.
    last_run INTEGER NOT NULL,
    last_event INTEGER NOT NULL
) STRICT;

INSERT INTO store VALUES (0, 0, 0, 0);

-- Files that every coordinator of this store must have, such as its TLS key. Encrypted under a data key.
CREATE TABLE keepsakes (
    name TEXT PRIMARY KEY,
    sealed TEXT NOT NULL
) STRICT;

-- After a restore: the attempts of a run that its hosts remember, and the backup did not have.
CREATE TABLE recollections (
    run TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

CREATE TABLE projects (
    name TEXT PRIMARY KEY,
    -- JSON, with its members.
    record TEXT NOT NULL
) STRICT;

CREATE TABLE users (
    name TEXT PRIMARY KEY,
    -- JSON, with the SHA-256 of each token and session.
    record TEXT NOT NULL
) STRICT;

CREATE TABLE policies (
    fleet TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

-- What secrets are encrypted under. Each is itself encrypted under a key that is not in the database.
CREATE TABLE data_keys (
    wrapped TEXT PRIMARY KEY,
    -- Milliseconds since 1970.
    created_at INTEGER NOT NULL
) STRICT;

CREATE TABLE events (
    sequence INTEGER PRIMARY KEY,
    -- Milliseconds since 1970.
    at INTEGER NOT NULL,
    -- The project whose members may read it, for as long as that exists.
    audience TEXT,
    -- These four repeat the record, to search by.
    project TEXT,
    user_name TEXT,
    topic TEXT NOT NULL,
    name TEXT NOT NULL,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

CREATE INDEX events_by_audience ON events (audience, sequence);
CREATE INDEX events_by_name ON events (name, sequence);
CREATE INDEX events_by_topic ON events (topic, sequence) WHERE topic <> 'run';
CREATE INDEX events_by_user ON events (user_name, sequence) WHERE user_name IS NOT NULL;

CREATE TABLE fleets (
    name TEXT PRIMARY KEY,
    -- JSON. The values of its variables are encrypted, as secrets are.
    record TEXT NOT NULL
) STRICT;

CREATE TABLE hosts (
    id TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

CREATE TABLE gateways (
    name TEXT PRIMARY KEY,
    -- JSON. The key of its certificate is encrypted, as a secret is.
    record TEXT NOT NULL
) STRICT;

CREATE TABLE secrets (
    project TEXT NOT NULL REFERENCES projects (name) ON DELETE CASCADE,
    name TEXT NOT NULL,
    -- Encrypted under a data key.
    sealed TEXT NOT NULL,
    -- Milliseconds since 1970.
    updated_at INTEGER NOT NULL,
    PRIMARY KEY (project, name)
) STRICT;

CREATE TABLE runs (
    sequence INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    project TEXT NOT NULL REFERENCES projects (name) ON DELETE CASCADE,
    name TEXT NOT NULL,
    -- The array or schedule that it is an item of, whose spec it shares, or the service that it is a replica of.
    parent INTEGER REFERENCES runs (sequence) ON DELETE CASCADE,
    -- Its index there.
    item INTEGER,
    finished INTEGER NOT NULL,
    -- These four repeat the record, to search and sort by. The last two are milliseconds, and millionths of a dollar.
    status TEXT NOT NULL,
    user_name TEXT NOT NULL,
    duration INTEGER NOT NULL,
    cost INTEGER NOT NULL,
    -- Milliseconds since 1970.
    finished_at INTEGER,
    -- Until `keep_logs` has passed.
    has_logs INTEGER NOT NULL DEFAULT 1,
    -- JSON: its state, attempts and history.
    record TEXT NOT NULL
) STRICT;

CREATE INDEX runs_by_name ON runs (project, name, sequence);
CREATE INDEX runs_by_project ON runs (project, parent, sequence);
CREATE INDEX runs_by_end ON runs (has_logs, finished_at) WHERE finished = 1;
CREATE INDEX items ON runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX unfinished_runs ON runs (project, parent, sequence) WHERE finished = 0;
-- For searches, which leave out items and replicas.
CREATE INDEX roots ON runs (sequence) WHERE parent IS NULL;
CREATE INDEX roots_by_name ON runs (name, sequence) WHERE parent IS NULL;
CREATE INDEX roots_by_status ON runs (status, sequence) WHERE parent IS NULL;
CREATE INDEX roots_by_user ON runs (user_name, sequence) WHERE parent IS NULL;
CREATE INDEX roots_by_duration ON runs (duration, sequence) WHERE parent IS NULL;
CREATE INDEX roots_by_cost ON runs (cost, sequence) WHERE parent IS NULL;

CREATE TABLE specs (
    run INTEGER PRIMARY KEY REFERENCES runs (sequence) ON DELETE CASCADE,
    -- JSON.
    spec TEXT NOT NULL
) STRICT;

-- What `notify` has yet to deliver.
CREATE TABLE notices (
    run INTEGER PRIMARY KEY REFERENCES runs (sequence) ON DELETE CASCADE,
    url TEXT NOT NULL,
    -- Milliseconds since 1970, or null once it has been given up.
    due INTEGER,
    tries INTEGER NOT NULL DEFAULT 0,
    trouble TEXT
) STRICT;

CREATE INDEX notices_by_time ON notices (due) WHERE due IS NOT NULL;

-- GPU-hours, under `PROJECT/USER`.
CREATE TABLE ledgers (
    owner TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

-- Under `project/NAME` or `user/NAME`.
CREATE TABLE quotas (
    account TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

-- What rented machines have cost, and may cost, under `fleet/NAME` or `project/NAME`.
CREATE TABLE purses (
    account TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;

-- One row: what tells this coordinator's things at a provider from all others.
CREATE TABLE marks (
    name TEXT PRIMARY KEY,
    -- JSON.
    record TEXT NOT NULL
) STRICT;
