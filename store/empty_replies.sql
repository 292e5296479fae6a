-- Format 2 stored a server's empty reply with no tokens as a wrong answer. Forgetting it has the row asked again.

CREATE OR REPLACE TEMPORARY TABLE empty_replies AS
SELECT run_id, input_id, rollout FROM responses SEMI JOIN (FROM runs WHERE (settings->>'identity') LIKE 'served %') USING (run_id)
WHERE response = '' AND coalesce(reasoning, '') = '' AND (tokens = 0 OR (tokens IS NULL AND finish_reason = 'stop'));

CREATE OR REPLACE TEMPORARY TABLE empty_attempts AS
SELECT DISTINCT run_id, sample_id, rollout FROM empty_replies JOIN source_rows USING (input_id);

DELETE FROM responses WHERE (run_id, input_id, rollout) IN (FROM empty_replies);
DELETE FROM grades WHERE (run_id, sample_id, rollout) IN (FROM empty_attempts);
DELETE FROM verifications WHERE (run_id, sample_id, 0) IN (FROM empty_attempts);
UPDATE marks SET score = NULL, case_key = NULL WHERE (run_id, input_id, 0) IN (FROM empty_replies);

-- Their labels must not pass to the real responses. Under another run's id they are kept, as stale.
INSERT OR IGNORE INTO labels
SELECT * REPLACE (run_id || ' empty' AS run_id) FROM labels WHERE (run_id, sample_id, 0) IN (FROM empty_attempts);
DELETE FROM labels WHERE (run_id, sample_id, 0) IN (FROM empty_attempts);
UPDATE batches SET sample_ids = list_filter(sample_ids, lambda id: NOT list_contains(emptied.ids, id))
FROM (SELECT run_id, list(sample_id) AS ids FROM empty_attempts WHERE rollout = 0 GROUP BY ALL) emptied
WHERE batches.run_id = emptied.run_id AND outcome IS NULL;

DROP TABLE empty_replies;
DROP TABLE empty_attempts;
