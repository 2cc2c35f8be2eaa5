-- Sending campaigns, and loading their logs.

-- name: assign_arms
-- A user without a message in the campaign, and their arm, which depends only on $name, user_id and `shares`.
-- It is NULL for the holdout, which depends only on user_id, $holdout_salt and $holdout_share.
WITH audience AS (
    SELECT user_id FROM _hiersql.current_users WHERE $is_all_users
    UNION
    SELECT user_id FROM requested_users WHERE NOT _hiersql.is_erased(user_id)
    EXCEPT
    SELECT user_id FROM campaign_sends WHERE campaign = $name
),
arm_ranges AS (
    SELECT arm, sum(share) OVER (ORDER BY arm) - share AS lower_bound FROM shares
),
hashed_users AS (
    SELECT
        user_id,
        _hiersql.hash_to_fraction($name || ':' || user_id) AS hash_fraction,
        -- The inner digest keeps the two hashes independent, whatever the campaign's name.
        _hiersql.hash_to_fraction(md5($holdout_salt) || user_id) < $holdout_share AS is_held_out
    FROM audience
)
SELECT user_id, arg_max(arm, lower_bound) FILTER (WHERE NOT is_held_out) AS arm
FROM hashed_users
JOIN arm_ranges ON lower_bound <= hash_fraction
GROUP BY user_id
ORDER BY user_id;

-- name: insert_assignments
-- Insert the `assignments` of users who have none in their campaign. Returns their count.
INSERT INTO _hiersql.campaign_assignments
SELECT assignments.campaign, user_keys.user_key, min(assignments.arm::VARCHAR), min(assignments.time)
FROM assignments
JOIN _hiersql.user_keys USING (user_id)
ANTI JOIN _hiersql.campaign_assignments AS stored USING (campaign, user_key)
GROUP BY ALL;

-- name: get_holdout
-- One row: the holdout of the campaign $name, or the one that it will inherit.
SELECT coalesce(campaigns.holdout_share, holdout.share) AS share, coalesce(campaigns.holdout_salt, holdout.salt) AS salt
FROM _hiersql.holdout
LEFT JOIN _hiersql.campaigns ON campaigns.campaign = $name;

-- name: save_holdout
-- Store the holdout of the campaign $name, which later campaigns inherit.
UPDATE _hiersql.campaigns SET holdout_share = $share, holdout_salt = $salt WHERE campaign = $name;
UPDATE _hiersql.holdout SET share = $share, salt = $salt;

-- name: get_effects
-- An arm and a metric of the campaign $name, or of every campaign if that is NULL.
SELECT * FROM campaign_effects WHERE campaign = coalesce($name, campaign) ORDER BY campaign, metric, arm;

-- name: get_mailing
-- A link of a campaign's mailing, to the current users or to the requested ones, unless its title left the catalog.
WITH unavailable_links AS (
    SELECT recommender AS arm, titles.kind, titles.id
    FROM _hiersql.unavailable_titles
    JOIN _hiersql.recommender_titles USING (title_key)
    JOIN _hiersql.recommenders USING (recommender_key)
    JOIN _hiersql.titles USING (title_key)
)
SELECT campaign, user_id, arm, rank, kind, id, label, time
FROM _hiersql.campaign_sends
JOIN _hiersql.user_keys USING (user_key)
ANTI JOIN unavailable_links USING (arm, kind, id)
WHERE campaign = $name
    AND user_id IN (
        SELECT user_id FROM _hiersql.current_users WHERE $is_all_users UNION ALL SELECT user_id FROM requested_users
    )
ORDER BY user_id, rank;

-- name: insert_mailing
-- A link of a new message. A user gets one message in a campaign that hiersql assigns.
INSERT INTO _hiersql.campaign_sends
SELECT $name, user_keys.user_key, links.arm, links.kind, links.id, $time, links.rank, links.label
FROM links
JOIN _hiersql.user_keys USING (user_id)
WHERE user_keys.user_key NOT IN (SELECT user_key FROM _hiersql.campaign_sends WHERE campaign = $name);

-- name: save_send_arguments
-- Store the arguments that a retry must repeat.
UPDATE _hiersql.campaigns SET send_arguments = $arguments::JSON WHERE campaign = $name;

-- name: compare_sends
-- Which arguments contradict the stored links and settings, for a campaign that did not record its arguments.
-- A flag is NULL if the stored data does not determine it.
WITH sends AS (
    SELECT bool_or(time = $time::TIMESTAMP) AS has_time, min(time) AS time, max(rank) AS top_n
    FROM _hiersql.campaign_sends
    WHERE campaign = $name
)
SELECT
    sends.time,
    NOT sends.has_time AS has_other_time,
    sends.top_n,
    -- Lists may be shorter than top_n, so only a lower one is a contradiction.
    sends.top_n > $top_n AS has_other_top_n,
    campaigns.control,
    campaigns.control <> $control::VARCHAR AS has_other_control,
    campaigns.response_window AS "window",
    campaigns.response_window::INTERVAL <> $window::INTERVAL AS has_other_window
FROM sends, campaigns
WHERE campaigns.campaign = $name;

-- name: configure
-- Set the control and the window of the campaigns $names. A NULL parameter keeps the stored value.
UPDATE _hiersql.campaigns
SET control = coalesce($control, control), response_window = coalesce($window::INTERVAL, response_window)
WHERE list_contains($names::VARCHAR[], campaign);

-- name: drop
-- Delete a campaign, its assignments, its sends and the responses that name it.
DELETE FROM _hiersql.campaign_assignments WHERE campaign = $name;
DELETE FROM _hiersql.campaign_responses WHERE campaign = $name;
DELETE FROM _hiersql.campaign_sends WHERE campaign = $name;
DELETE FROM _hiersql.campaigns WHERE campaign = $name;

-- name: get_link_rates
-- An arm of the campaign $name, or of every campaign if that is NULL.
SELECT * FROM link_rates WHERE campaign = coalesce($name, campaign) ORDER BY campaign, link_rate DESC, arm;

-- name: list
-- A campaign, with its arms that have sends, and their shares if hiersql assigned the users.
SELECT
    campaign,
    stored.arms::VARCHAR AS arm_shares,
    stored.send_arguments::VARCHAR AS send_arguments,
    coalesce(summary.arms, []) AS arms,
    summary.control
FROM _hiersql.campaigns AS stored
JOIN campaigns AS summary USING (campaign);

-- name: count_responses
-- One row: the numbers of `new_responses` of unknown users, and of those that are attributed to no link.
SELECT
    count(*) FILTER (WHERE user_keys.user_key IS NULL) AS unknown_user_count,
    count(*) FILTER (
        WHERE user_keys.user_key IS NOT NULL AND NOT EXISTS (
            FROM _hiersql.attributed AS clicks
            WHERE clicks.user_key = user_keys.user_key
                AND clicks.id = new_responses.id
                AND clicks.clicked_at = new_responses.time
                AND clicks.kind = coalesce(new_responses.kind, clicks.kind)
                AND clicks.campaign = coalesce(new_responses.campaign, clicks.campaign)
        )
    ) AS unmatched_count
FROM new_responses
LEFT JOIN _hiersql.user_keys USING (user_id);

-- name: insert_responses
-- Insert the `new_responses` of known users that are not stored yet. Returns their count.
INSERT INTO _hiersql.campaign_responses
SELECT new_responses.campaign, user_keys.user_key, new_responses.kind, new_responses.id, new_responses.time
FROM new_responses
JOIN _hiersql.user_keys USING (user_id)
EXCEPT
SELECT * FROM _hiersql.campaign_responses;

-- name: insert_sends
-- Insert the links of `new_sends` that are not stored yet. Returns their count.
INSERT INTO _hiersql.campaign_sends (campaign, user_key, arm, kind, id, time)
SELECT
    new_sends.campaign,
    user_keys.user_key,
    new_sends.arm,
    coalesce(new_sends.kind, segment_ids.kind, 'item'),
    new_sends.id,
    new_sends.time
FROM new_sends
JOIN _hiersql.user_keys USING (user_id)
LEFT JOIN (
    -- If kind is NULL, an id refers to a segment only if no item has that id.
    SELECT segment_id AS id, 'segment' AS kind FROM _hiersql.segments
    EXCEPT
    SELECT item_id, 'segment' FROM _hiersql.item_keys
) AS segment_ids USING (id)
WHERE NOT EXISTS (
    FROM _hiersql.campaign_sends AS stored
    WHERE (stored.campaign, stored.user_key, stored.arm, stored.id, stored.time)
        = (new_sends.campaign, user_keys.user_key, new_sends.arm, new_sends.id, new_sends.time)
        AND stored.kind = coalesce(new_sends.kind, stored.kind)
)
GROUP BY ALL;

-- name: create
-- Insert the campaigns $names that do not exist yet.
INSERT INTO _hiersql.campaigns (campaign, arms)
SELECT campaign, $arms::JSON
FROM (SELECT unnest($names::VARCHAR[]) AS campaign EXCEPT SELECT campaign FROM _hiersql.campaigns);

-- name: find_conflicting_assignments
-- The first message that is in two arms. Its clicks could not be attributed to one.
SELECT campaign, user_id, time, min(arm) AS first_arm, max(arm) AS last_arm
FROM campaign_sends
WHERE list_contains($names::VARCHAR[], campaign)
GROUP BY campaign, user_id, time
HAVING first_arm <> last_arm
ORDER BY ALL
LIMIT 1;
