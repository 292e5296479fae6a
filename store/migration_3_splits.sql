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

