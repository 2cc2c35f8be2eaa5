-- A user whom a campaign assigned, with or without a message. The arm is NULL for the holdout.
CREATE TABLE _hiersql.campaign_assignments (
    campaign VARCHAR NOT NULL,
    user_key INTEGER NOT NULL,
    arm VARCHAR,
    time TIMESTAMP NOT NULL
);

-- The one row of the holdout that a new campaign inherits.
CREATE TABLE _hiersql.holdout (share DOUBLE NOT NULL, salt VARCHAR NOT NULL);
INSERT INTO _hiersql.holdout VALUES (0, '');
