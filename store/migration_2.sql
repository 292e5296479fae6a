-- Evaluation.

ALTER TABLE responses ADD COLUMN seconds DOUBLE;
-- Kept for evaluation alone: each token's text, and its route in each GPR layer as a digit.
ALTER TABLE responses ADD COLUMN pieces VARCHAR[];
ALTER TABLE responses ADD COLUMN routes VARCHAR[];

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
