-- Views hold no data, so they are remade whenever this file changes.

CREATE OR REPLACE VIEW samples AS
SELECT
    i.sample_id, i.source, r.question, r.answer, r.id, r.position, r.choices, r.also_accepted, r.category,
    r.solution, r.description, r.facts, r.images, i.input_id, i.group_id, i.held_out, i.place
FROM sample_index i JOIN source_rows r USING (source, position);

CREATE OR REPLACE VIEW rejects AS
SELECT source, position, reason, detail FROM rejected_rows
UNION ALL
SELECT r.source, r.position, 'duplicate', 'same as ' || i.source || ' position ' || i.position
FROM source_rows r JOIN sample_index i USING (sample_id)
WHERE r.source != i.source OR r.position != i.position
UNION ALL
SELECT r.source, r.position, 'benchmark leak', min(l.benchmark || ' item ' || l.item)
FROM source_rows r JOIN leaks l USING (input_id)
GROUP BY r.source, r.position;

CREATE OR REPLACE VIEW conflicts AS
SELECT sample_id, source, position, question, answer, input_id
FROM samples
WHERE input_id IN (SELECT input_id FROM sample_index GROUP BY input_id HAVING count(*) > 1);

CREATE OR REPLACE VIEW attempts AS
SELECT
    g.sample_id, runs.model, g.rollout, r.response, nullif(g.outcome, 'ungraded') = 'correct' AS correct,
    r.finish_reason, g.outcome, g.extracted, g.cut_off, r.tokens, r.route_counts, r.reasoning, g.run_id
FROM grades g
JOIN runs USING (run_id)
JOIN sample_index i USING (sample_id)
JOIN responses r ON r.run_id = g.run_id AND r.input_id = i.input_id AND r.rollout = g.rollout
WHERE runs.purpose = 'mine';

-- How each mined sample fared. It reads no response text, so counting by it is quick.
CREATE OR REPLACE VIEW results AS
SELECT
    g.sample_id, runs.model,
    CASE WHEN g.outcome = 'correct' THEN 'solved' WHEN g.cut_off THEN 'cut off' ELSE 'failed' END AS result,
    sampled.pass_rate, coalesce(sampled.rollouts, 0) AS rollouts, i.source, i.input_id, i.held_out, i.place,
    g.run_id
FROM grades g
JOIN runs USING (run_id)
JOIN sample_index i USING (sample_id)
LEFT JOIN (
    SELECT run_id, sample_id, avg((outcome = 'correct')::INTEGER) AS pass_rate, count(*) AS rollouts
    FROM grades WHERE rollout > 0 AND outcome != 'ungraded' GROUP BY ALL
) sampled USING (run_id, sample_id)
WHERE g.rollout = 0 AND g.outcome != 'ungraded' AND runs.purpose = 'mine';

CREATE OR REPLACE VIEW failures AS
SELECT f.sample_id, f.model, r.response, f.pass_rate, f.rollouts, f.source, r.reasoning, f.run_id
FROM results f JOIN responses r USING (run_id, input_id)
WHERE f.result = 'failed' AND r.rollout = 0;

-- Wrong responses that never come to an end, or to an answer. One loops if it has said its last stretch before.
CREATE OR REPLACE VIEW habits AS
WITH capped AS (
    SELECT run_id, input_id, coalesce(reasoning, '') || response AS text
    FROM responses WHERE rollout = 0 AND finish_reason = 'length'
), endless AS (
    SELECT run_id, input_id, length(text) >= 48 AND contains(text[:-stretch - 1], text[-stretch:]) AS loops
    FROM (SELECT *, least(120, length(text) // 3) AS stretch FROM capped)
)
SELECT
    g.sample_id, runs.model, CASE loops WHEN true THEN 'loops' WHEN false THEN 'rambles' ELSE 'no answer' END AS habit,
    g.cut_off, g.run_id
FROM grades g JOIN runs USING (run_id) JOIN sample_index USING (sample_id) LEFT JOIN endless USING (run_id, input_id)
WHERE g.rollout = 0 AND runs.purpose = 'mine'
    AND (g.outcome = 'no_answer' OR (g.outcome = 'wrong' AND loops IS NOT NULL));

CREATE OR REPLACE VIEW skipped AS
SELECT i.sample_id, runs.model, e.reason, e.detail, i.source, i.position, e.run_id
FROM ask_errors e JOIN runs USING (run_id) JOIN sample_index i USING (input_id)
ANTI JOIN (SELECT run_id, input_id FROM responses WHERE rollout = 0) USING (run_id, input_id)
WHERE runs.purpose = 'mine'
UNION ALL
SELECT sample_id, runs.model, 'grader bug',
    'Mend your --grader function, or upgrade gpro-data. The stored response is then graded again.',
    source, position, run_id
FROM grades JOIN runs USING (run_id) JOIN sample_index USING (sample_id)
WHERE outcome = 'ungraded' AND rollout = 0 AND runs.purpose = 'mine';

-- Failures whose pass rate lacks a sampled attempt, because it could not be had.
CREATE OR REPLACE VIEW skipped_rollouts AS
SELECT f.sample_id, f.model, e.rollout, e.reason, e.detail, f.source, e.run_id
FROM ask_errors e JOIN results f USING (run_id, input_id)
ANTI JOIN (SELECT run_id, input_id, rollout FROM responses) USING (run_id, input_id, rollout)
WHERE e.rollout > 0 AND f.result = 'failed';

-- A label is stale, and left out here, once its row has changed or is no longer a failure.
CREATE OR REPLACE VIEW attributions AS
SELECT
    l.sample_id, l.teacher, l.cause, l.subtype, l.evidence, l.wrong_passage, l.facts, l.solution, f.model,
    l.teacher_model, l.teacher_key, l.labelled_at, l.run_id
FROM labels l JOIN results f USING (run_id, sample_id)
WHERE l.cause IS NOT NULL AND f.result = 'failed';

CREATE OR REPLACE VIEW stale_labels AS
SELECT sample_id, teacher, cause, run_id
FROM labels ANTI JOIN (SELECT run_id, sample_id FROM results WHERE result = 'failed') USING (run_id, sample_id)
WHERE cause IS NOT NULL AND run_id != 'audit';

-- Of a teacher's audits that have a verdict, one on real cases decides over one on planted cases.
CREATE OR REPLACE VIEW audits AS
SELECT
    teacher, cases_from, verdict, confusion,
    verdict != 'undecided'
        AND row_number() OVER (PARTITION BY teacher_key ORDER BY verdict = 'undecided', cases_from = 'planted') = 1
        AS decides,
    overruled, teacher_key
FROM audit_results;

-- The one label of each failure that later stages use: a person's, else the newest that is not 'unclear'.
-- A label without a solution of its own borrows another teacher's. A teacher that failed its audit has no say,
-- unless the user insisted, and then only where nobody else names a cause. Where putting a teacher's facts to the
-- student shows the other cause, the probes win.
CREATE OR REPLACE VIEW causes AS
WITH heard AS (
    FROM attributions
    LEFT JOIN (SELECT teacher_key, overruled FROM audits WHERE decides AND verdict = 'failed') USING (teacher_key)
    WHERE overruled IS NOT false
), corrections AS (
    SELECT run_id, sample_id, teacher_key, v.cause AS probe_cause, v.evidence AS probe_evidence
    FROM verifications v JOIN labels l USING (run_id, sample_id, teacher_key)
    WHERE v.cause IN ('perception', 'reasoning') AND v.cause != l.cause
)
SELECT * EXCLUDE (overruled) REPLACE (first_value(solution IGNORE NULLS) OVER ranked AS solution) FROM (
    SELECT * EXCLUDE (probe_cause, probe_evidence) REPLACE (
        coalesce(probe_cause, cause) AS cause,
        coalesce(probe_evidence, evidence) AS evidence,
        if(probe_cause IS NULL, subtype, NULL) AS subtype,
        if(probe_cause IS NULL, wrong_passage, NULL) AS wrong_passage,
        if(probe_cause IS NULL, teacher, 'probe') AS teacher,
        if(probe_cause IS NULL, teacher_key, 'probe') AS teacher_key
    )
    FROM heard LEFT JOIN corrections USING (run_id, sample_id, teacher_key)
)
WINDOW ranked AS (
    PARTITION BY run_id, sample_id
    ORDER BY teacher_key != 'person', cause = 'unclear', overruled IS NOT NULL, labelled_at DESC, teacher_key
    ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
)
QUALIFY row_number() OVER ranked = 1;

CREATE OR REPLACE VIEW label_problems AS
SELECT sample_id, teacher, problem, evidence AS detail, reply, teacher_key, run_id
FROM labels SEMI JOIN (FROM results WHERE result = 'failed') USING (run_id, sample_id)
WHERE problem IS NOT NULL;

CREATE OR REPLACE VIEW verified AS
SELECT sample_id, teacher, a.cause, v.cause AS probe_cause, v.evidence AS probe_evidence, teacher_key, run_id
FROM attributions a JOIN verifications v USING (run_id, sample_id, teacher_key)
WHERE v.cause IS NOT NULL;

CREATE OR REPLACE VIEW spending AS
SELECT model, sum(dollars) AS dollars, coalesce(sum(dollars) FILTER (NOT settled), 0) AS of_which_unsettled
FROM charges GROUP BY ALL;

-- A judged evaluation is scored by the latest judge that has seen all of it, so that its models compare.
CREATE OR REPLACE VIEW scores AS
WITH judges AS (
    SELECT evaluation_id, judge
    FROM marks JOIN judgements USING (case_key)
    JOIN (SELECT evaluation_id, count(case_key) AS cases FROM marks GROUP BY ALL) USING (evaluation_id)
    GROUP BY evaluation_id, judge, cases HAVING count(*) = cases
    QUALIFY row_number() OVER (PARTITION BY evaluation_id ORDER BY max(judged_at) DESC, judge) = 1
)
SELECT
    e.benchmark, runs.model, m.role, m.item, m.question, m.answer, r.response, coalesce(m.score, j.score) AS score,
    m.seen, m.category, r.finish_reason, r.tokens, r.seconds, r.route_counts, r.pieces, r.routes, judges.judge,
    m.sample_id, m.group_id, m.variants, m.position, m.case_key, m.run_id, m.evaluation_id, m.grader_score
FROM marks m
JOIN evaluations e USING (evaluation_id)
JOIN runs ON runs.run_id = m.run_id
LEFT JOIN (FROM responses WHERE rollout = 0 AND run_id IN (SELECT run_id FROM marks)) r
    ON r.run_id = m.run_id AND r.input_id = m.input_id
LEFT JOIN judges ON judges.evaluation_id = m.evaluation_id
LEFT JOIN judgements j ON j.case_key = m.case_key AND j.judge = judges.judge;
