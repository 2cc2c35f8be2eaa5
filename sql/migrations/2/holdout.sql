-- Campaigns can have a holdout. Those of format 1 have none, and their assignments follow from their sends.
ALTER TABLE _hiersql.campaigns ADD COLUMN holdout_share DOUBLE DEFAULT 0;
ALTER TABLE _hiersql.campaigns ADD COLUMN holdout_salt VARCHAR DEFAULT '';

CREATE TABLE _hiersql.campaign_assignments (
    campaign VARCHAR NOT NULL,
    user_key INTEGER NOT NULL,
    arm VARCHAR,
    time TIMESTAMP NOT NULL
);

CREATE TABLE _hiersql.holdout (share DOUBLE NOT NULL, salt VARCHAR NOT NULL);
INSERT INTO _hiersql.holdout VALUES (0, '');
