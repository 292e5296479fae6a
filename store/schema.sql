-- The tables of format 2. Migrations bring them up to date. Tables are private: users read the views in views.sql.

CREATE TABLE meta (key VARCHAR PRIMARY KEY, value VARCHAR NOT NULL);

CREATE TABLE sources (
    source VARCHAR PRIMARY KEY,
    kind VARCHAR NOT NULL,
    location VARCHAR NOT NULL,
    -- From the workspace, to find data that moved together with it.
    relative_location VARCHAR,
    columns VARCHAR NOT NULL,
    holdout DOUBLE NOT NULL,
    -- What to check for leaks, and which of those could be checked.
    benchmarks VARCHAR[] NOT NULL,
    benchmarks_checked VARCHAR[] NOT NULL,
    -- Of how the rows were read, and of what they were checked against.
    fingerprint VARCHAR NOT NULL,
    leak_fingerprint VARCHAR NOT NULL,
    added_at TIMESTAMP NOT NULL DEFAULT current_timestamp
);

-- Every usable row of each source as it now stands, duplicates included.
CREATE TABLE source_rows (
    source VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    sample_id VARCHAR NOT NULL,
    input_id VARCHAR NOT NULL,
    id VARCHAR,
    question VARCHAR NOT NULL,
    choices VARCHAR[] NOT NULL,
    answer VARCHAR NOT NULL,
    also_accepted VARCHAR[] NOT NULL,
    images STRUCT(
        digest VARCHAR, storage VARCHAR, path VARCHAR, start BIGINT, size BIGINT, crc32 BIGINT, phash VARCHAR
    )[] NOT NULL,
    category VARCHAR,
    solution VARCHAR,
    description VARCHAR,
    facts STRUCT(question VARCHAR, answer VARCHAR)[] NOT NULL,
    -- Rows that share any of these belong to one group, which no split may separate.
    group_keys VARCHAR[] NOT NULL
);

CREATE TABLE rejected_rows (source VARCHAR NOT NULL, position BIGINT NOT NULL, reason VARCHAR NOT NULL, detail VARCHAR);

-- The files that a source was read from, as they then were. If none has changed, nor has the source.
CREATE TABLE watched_files (source VARCHAR NOT NULL, path VARCHAR NOT NULL, stamp VARCHAR NOT NULL);

-- What is known of each image file, so that it is decoded only when it changes.
CREATE TABLE image_files (
    source VARCHAR,
    name VARCHAR,
    stamp VARCHAR NOT NULL,
    digest VARCHAR NOT NULL,
    storage VARCHAR NOT NULL,
    path VARCHAR NOT NULL,
    start BIGINT NOT NULL,
    size BIGINT NOT NULL,
    crc32 BIGINT NOT NULL,
    phash VARCHAR NOT NULL
);

-- Group keys of rows that were ever held out. Nothing is removed, so a test row stays one.
CREATE TABLE reserved_keys (key VARCHAR NOT NULL);

CREATE TABLE leaks (source VARCHAR NOT NULL, input_id VARCHAR NOT NULL, benchmark VARCHAR NOT NULL, item VARCHAR NOT NULL);

-- One row per distinct sample, derived from the tables above after each ingest.
CREATE TABLE sample_index (
    sample_id VARCHAR NOT NULL,
    input_id VARCHAR NOT NULL,
    source VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    group_id VARCHAR NOT NULL,
    held_out BOOLEAN NOT NULL,
    -- The fair order that every limit follows.
    place DOUBLE NOT NULL
);

-- A model, asked in one way for one purpose. Any other setting is another run.
CREATE TABLE runs (
    run_id VARCHAR PRIMARY KEY,
    purpose VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    settings VARCHAR NOT NULL,
    used_at TIMESTAMP NOT NULL
);

-- Keyed by what the model was shown, so a corrected gold keeps them.
CREATE TABLE responses (
    run_id VARCHAR,
    input_id VARCHAR,
    rollout INTEGER,
    response VARCHAR NOT NULL,
    reasoning VARCHAR,
    finish_reason VARCHAR NOT NULL,
    tokens INTEGER,
    route_counts BIGINT[],
    seconds DOUBLE,
    -- Kept for evaluation only: each token's text, and its route in each GPR layer as a digit.
    pieces VARCHAR[],
    routes VARCHAR[],
    PRIMARY KEY (run_id, input_id, rollout)
);

CREATE TABLE grades (
    run_id VARCHAR,
    sample_id VARCHAR,
    rollout INTEGER,
    outcome VARCHAR NOT NULL,
    extracted VARCHAR,
    -- Stopped at the token cap before giving an answer.
    cut_off BOOLEAN NOT NULL,
    grader VARCHAR NOT NULL,
    PRIMARY KEY (run_id, sample_id, rollout)
);

-- Why a row could not be asked. Such a row is tried again, and is never a wrong answer.
CREATE TABLE ask_errors (
    run_id VARCHAR,
    input_id VARCHAR,
    reason VARCHAR NOT NULL,
    detail VARCHAR,
    PRIMARY KEY (run_id, input_id)
);

-- A teacher's outcome for one failure: a cause, or the problem that kept it from giving one.
CREATE TABLE labels (
    run_id VARCHAR,
    sample_id VARCHAR,
    teacher_key VARCHAR,
    teacher VARCHAR NOT NULL,
    teacher_model VARCHAR,
    cause VARCHAR,
    subtype VARCHAR,
    evidence VARCHAR,
    wrong_passage VARCHAR,
    facts STRUCT(question VARCHAR, answer VARCHAR)[],
    solution VARCHAR,
    problem VARCHAR,
    reply VARCHAR,
    input_tokens INTEGER,
    output_tokens INTEGER,
    labelled_at TIMESTAMP NOT NULL,
    PRIMARY KEY (run_id, sample_id, teacher_key)
);

-- What putting a teacher's visual facts to the student showed.
CREATE TABLE verifications (
    run_id VARCHAR,
    sample_id VARCHAR,
    teacher_key VARCHAR,
    cause VARCHAR,
    evidence VARCHAR,
    PRIMARY KEY (run_id, sample_id, teacher_key)
);

-- Written at its worst case before a request or batch is sent, and settled once its usage is known.
CREATE TABLE charges (
    charge_id VARCHAR PRIMARY KEY,
    model VARCHAR NOT NULL,
    dollars DOUBLE NOT NULL,
    settled BOOLEAN NOT NULL,
    charged_at TIMESTAMP NOT NULL
);

-- Written before a batch is created, under the tag that the batch then carries.
CREATE TABLE batches (
    tag VARCHAR PRIMARY KEY,
    run_id VARCHAR NOT NULL,
    teacher_key VARCHAR NOT NULL,
    teacher VARCHAR NOT NULL,
    host VARCHAR NOT NULL,
    sample_ids VARCHAR[] NOT NULL,
    input_tokens BIGINT NOT NULL,
    reserved DOUBLE NOT NULL,
    batch_id VARCHAR,
    -- Null until the batch's results are in.
    outcome VARCHAR
);

-- A model on one set of questions, with whatever it was compared against.
CREATE TABLE evaluations (
    evaluation_id VARCHAR PRIMARY KEY,
    run_id VARCHAR NOT NULL,
    benchmark VARCHAR NOT NULL,
    notes VARCHAR[] NOT NULL,
    evaluated_at TIMESTAMP NOT NULL
);

-- It holds the question and gold, so that judging and reporting need neither the data nor the model.
CREATE TABLE marks (
    evaluation_id VARCHAR,
    -- model, base or random routes.
    role VARCHAR,
    position INTEGER,
    run_id VARCHAR NOT NULL,
    item VARCHAR NOT NULL,
    sample_id VARCHAR NOT NULL,
    input_id VARCHAR NOT NULL,
    question VARCHAR NOT NULL,
    answer VARCHAR NOT NULL,
    category VARCHAR,
    group_id VARCHAR NOT NULL,
    -- How many variants of it the benchmark has, where that has a worst case.
    variants INTEGER,
    seen BOOLEAN NOT NULL,
    -- One or the other is set, unless the question could not be asked.
    score DOUBLE,
    case_key VARCHAR,
    PRIMARY KEY (evaluation_id, role, position)
);

CREATE TABLE judgements (
    case_key VARCHAR,
    judge VARCHAR,
    score DOUBLE NOT NULL,
    reply VARCHAR NOT NULL,
    judged_at TIMESTAMP NOT NULL,
    PRIMARY KEY (case_key, judge)
);

-- No row that shows one of these enters a curriculum.
CREATE TABLE benchmark_images (digest VARCHAR PRIMARY KEY);
