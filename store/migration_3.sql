-- Which side of a split each image is on.

-- Every image that was searched for copies. It stays after its file has gone, so a later copy still finds it.
CREATE TABLE compared_images (digest VARCHAR NOT NULL, phash VARCHAR NOT NULL);

-- Two images that are one picture, saved twice. They belong to one group.
CREATE TABLE image_copies (digest VARCHAR NOT NULL, other VARCHAR NOT NULL);

-- The side, 'train' or 'validation', of each group key that a curriculum could take. It never changes.
CREATE TABLE sides (key VARCHAR NOT NULL, side VARCHAR NOT NULL);

-- The group of every key, derived with sample_index. It includes the keys of copies that have left the workspace.
CREATE TABLE key_groups (key VARCHAR NOT NULL, group_id VARCHAR NOT NULL);
INSERT INTO key_groups
SELECT DISTINCT unnest(group_keys), group_id FROM source_rows JOIN sample_index USING (sample_id);

-- What stored work is keyed by.

-- Which attempt could not be had. Null is the greedy one.
ALTER TABLE ask_errors ADD COLUMN rollout INTEGER;
-- The server took no temperature, so even the attempt that stands for the greedy one was sampled.
ALTER TABLE responses ADD COLUMN temperature_refused BOOLEAN;

-- Where each of the models served under one name was last met, and what the server said of it.
CREATE TABLE sightings (
    subject VARCHAR,
    variant INTEGER,
    url VARCHAR,
    card VARCHAR,
    weights VARCHAR,
    seen_at TIMESTAMP NOT NULL,
    PRIMARY KEY (subject, variant, url)
);

INSERT INTO sightings BY NAME
SELECT subject, 0 AS variant, url, max(used_at) AS seen_at
FROM (
    SELECT purpose || ' ' || (settings->>'identity') AS subject, unnest(settings->>'$.servers[*]') AS url, used_at
    FROM runs WHERE purpose IN ('mine', 'evaluate')
)
GROUP BY ALL;

-- A run of held-out rows alone has nothing to train on, so it must not be the latest.
UPDATE runs SET used_at = (SELECT min(used_at) FROM runs) - INTERVAL 1 SECOND
WHERE run_id IN (SELECT run_id FROM grades JOIN sample_index USING (sample_id) GROUP BY ALL HAVING bool_and(held_out))
    AND purpose = 'mine';

-- The grader's verdict, where `score` follows a benchmark's own rule.
ALTER TABLE marks ADD COLUMN grader_score DOUBLE;

-- How each source is read and graded.

-- The folder that its image paths start from. Empty is the data's own folder.
ALTER TABLE sources ADD COLUMN image_root VARCHAR DEFAULT '';
ALTER TABLE sources ADD COLUMN relative_image_root VARCHAR;
-- A rule's name, or FILE.py:FUNCTION with an absolute path. Empty is the built-in grader.
ALTER TABLE sources ADD COLUMN grader VARCHAR DEFAULT '';
-- The layouts that were recognised in its rows. Empty is plain columns.
ALTER TABLE sources ADD COLUMN layout VARCHAR DEFAULT '';

-- Some deep and transparent images are now decoded in another way, so the next ingest looks at each file's header.
UPDATE image_files SET stamp = 'format 2';
