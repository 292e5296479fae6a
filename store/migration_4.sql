-- How a teacher did on one set of failures whose cause is known. Its replies are in `labels`.
CREATE TABLE audit_results (
    teacher_key VARCHAR,
    cases_from VARCHAR,
    teacher VARCHAR NOT NULL,
    -- Where the cases were read. Empty for those that need no path.
    location VARCHAR NOT NULL,
    -- JSON: counts by the known cause, and then by the teacher's.
    confusion VARCHAR NOT NULL,
    -- passed, failed or undecided.
    verdict VARCHAR NOT NULL,
    -- The user gave --skip-audit after this result.
    overruled BOOLEAN NOT NULL,
    PRIMARY KEY (teacher_key, cases_from)
);
