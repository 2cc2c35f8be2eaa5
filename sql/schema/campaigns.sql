-- A campaign and its settings.
CREATE TABLE _hiersql.campaigns (
    campaign VARCHAR NOT NULL,
    arms JSON,  -- each arm's share of the users, if hiersql assigned them
    control VARCHAR,
    response_window INTERVAL NOT NULL DEFAULT INTERVAL 7 DAY,
    send_arguments JSON,  -- the other arguments of the first `campaign send`, which a retry must repeat
    holdout_share DOUBLE DEFAULT 0,
    holdout_salt VARCHAR DEFAULT ''
);

-- A link to one title. The links with the same campaign, user and time are one message.
CREATE TABLE _hiersql.campaign_sends (
    campaign VARCHAR NOT NULL,
    user_key INTEGER NOT NULL,
    arm VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,
    id VARCHAR NOT NULL,
    time TIMESTAMP NOT NULL,
    rank INTEGER,
    label VARCHAR
);

-- A click. campaign and kind are NULL if its log lacks them.
CREATE TABLE _hiersql.campaign_responses (
    campaign VARCHAR,
    user_key INTEGER NOT NULL,
    kind VARCHAR,
    id VARCHAR NOT NULL,
    time TIMESTAMP NOT NULL
);
