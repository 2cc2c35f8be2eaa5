-- List metrics and their confidence intervals.

-- A share or a revenue in fixed point, so that sums do not depend on the order of summation.
CREATE OR REPLACE MACRO _hiersql.to_fixed_point(number) AS trunc(number * 1e15 + 0.5)::HUGEINT;

-- Half the width of a mean's 95% interval. The series is Student's quantile (Abramowitz and Stegun, 26.7.5).
CREATE OR REPLACE MACRO _hiersql.confidence_half_width(standard_deviation, sample_size) AS
round(standard_deviation / sqrt(sample_size), 12) * CASE sample_size
    WHEN 2 THEN 12.706205
    WHEN 3 THEN 4.302653
    ELSE 1.959964 + (
        2.372271 + (2.822499 + (2.555850 + 1.589534 / (sample_size - 1)) / (sample_size - 1)) / (sample_size - 1)
    ) / (sample_size - 1)
END;

-- A user and an available title with a rating in `test_table`. `revenue` is what they spent on it, or NULL without prices.
CREATE OR REPLACE MACRO _hiersql.find_relevant_titles(test_table, target_name, mixed, min_portion) AS TABLE
WITH test_lines AS NOT MATERIALIZED (FROM _hiersql.filter_window(test_table, NULL, NULL))
SELECT user_key, title_key, _hiersql.sum_amounts(_hiersql.compute_revenue(event, quantity, price)) AS revenue
FROM _hiersql.title_lines('test_lines', target_name, mixed, min_portion)
ANTI JOIN _hiersql.unavailable_titles USING (title_key)
GROUP BY user_key, title_key;

-- The same, and whether the user had seen the title in `train_table`.
CREATE OR REPLACE MACRO _hiersql.ground_truth(train_table, test_table, target_name, mixed, min_portion) AS TABLE
WITH relevant_titles AS MATERIALIZED (FROM _hiersql.find_relevant_titles(test_table, target_name, mixed, min_portion)),
seen_before AS (
    SELECT user_key, title_key
    FROM _hiersql.title_events(train_table, target_name, mixed, min_portion) AS train_events
    SEMI JOIN relevant_titles USING (user_key, title_key)
    WHERE train_events.seen
    UNION
    FROM _hiersql.dismissed_titles(train_table, target_name, mixed)
)
SELECT user_key, title_key, seen_before.user_key IS NOT NULL AS repeated, relevant_titles.revenue
FROM relevant_titles
LEFT JOIN seen_before USING (user_key, title_key);

-- A user and a distinct time of their qualified interactions with available titles: the possible request times.
CREATE OR REPLACE MACRO _hiersql.event_times(interactions_table, target_name, mixed, min_portion) AS TABLE
SELECT DISTINCT user_key, time
FROM _hiersql.title_events(interactions_table, target_name, mixed, min_portion)
ANTI JOIN _hiersql.unavailable_titles USING (title_key);

-- A user's list metrics for one configuration, cutoff and subset. A user with a relevant title counts, even
-- without a list. The parameters name tables with these columns:
--   lists_table: config_id, user_key, title_key, rank
--   relevant_table: subset, user_key, title_key, and optionally revenue. A user without any has no metric revenue.
--   cutoffs_table: config_id, top_n
CREATE OR REPLACE MACRO _hiersql.score_users(lists_table, relevant_table, cutoffs_table) AS TABLE
WITH priced_relevant AS NOT MATERIALIZED (
    FROM query_table(relevant_table) UNION ALL BY NAME SELECT NULL::DOUBLE AS revenue WHERE false
),
relevant_counts AS MATERIALIZED (
    SELECT subset, user_key, count(*) AS relevant_count, count(revenue) > 0 AS has_revenue
    FROM priced_relevant
    GROUP BY subset, user_key
),
hits AS (
    SELECT
        lists.config_id,
        relevant.subset,
        lists.user_key,
        lists.rank,
        relevant.revenue,
        row_number() OVER (
            PARTITION BY lists.config_id, relevant.subset, lists.user_key ORDER BY lists.rank
        ) AS hit_number
    FROM query_table(lists_table) AS lists
    JOIN priced_relevant AS relevant USING (user_key, title_key)
),
hit_totals AS (
    SELECT
        config_id,
        cutoffs.top_n,
        hits.subset,
        hits.user_key,
        count(*) AS hit_count,
        min(hits.rank) AS first_rank,
        sum(_hiersql.to_fixed_point(hits.hit_number / hits.rank)) / 1e15 AS precision_sum,
        sum(_hiersql.to_fixed_point(1 / log2(hits.rank + 1))) AS dcg,
        sum(hits.revenue::DECIMAL(38, 6))::DOUBLE AS revenue
    FROM hits
    JOIN query_table(cutoffs_table) AS cutoffs USING (config_id)
    WHERE hits.rank <= cutoffs.top_n
    GROUP BY ALL
),
ideal_dcgs AS (
    SELECT list_length, sum(_hiersql.to_fixed_point(1 / log2(list_length + 1))) OVER (ORDER BY list_length) AS dcg
    FROM (SELECT unnest(range(1, max(relevant_count) + 1)) AS list_length FROM relevant_counts)
)
SELECT
    cutoffs.config_id,
    cutoffs.top_n,
    relevant_counts.subset,
    relevant_counts.user_key,
    coalesce(hit_totals.hit_count / relevant_counts.relevant_count, 0) AS recall,
    coalesce(hit_totals.hit_count / cutoffs.top_n, 0) AS precision,
    coalesce(hit_totals.precision_sum / least(cutoffs.top_n, relevant_counts.relevant_count), 0) AS map,
    coalesce(hit_totals.precision_sum / cutoffs.top_n, 0) AS map_over_n,
    coalesce(hit_totals.dcg / ideal_dcgs.dcg, 0) AS ndcg,
    coalesce(1 / hit_totals.first_rank, 0) AS mrr,
    (hit_totals.hit_count IS NOT NULL)::DOUBLE AS hit_rate,
    CASE WHEN relevant_counts.has_revenue THEN coalesce(hit_totals.revenue, 0) END AS revenue
FROM relevant_counts
CROSS JOIN query_table(cutoffs_table) AS cutoffs
JOIN ideal_dcgs ON ideal_dcgs.list_length = least(cutoffs.top_n, relevant_counts.relevant_count)
LEFT JOIN hit_totals
    ON hit_totals.config_id = cutoffs.config_id
    AND hit_totals.top_n = cutoffs.top_n
    AND hit_totals.subset = relevant_counts.subset
    AND hit_totals.user_key = relevant_counts.user_key;

-- A metric's mean over users, with its 95% confidence interval. `scores_table` names a table of config_id, top_n,
-- subset and one column per metric.
CREATE OR REPLACE MACRO _hiersql.compute_means(scores_table) AS TABLE
WITH moments AS (
    SELECT
        config_id,
        top_n,
        subset,
        {
            'users': count(COLUMNS(* EXCLUDE (config_id, top_n, subset))),
            'total': sum(_hiersql.to_fixed_point(COLUMNS(* EXCLUDE (config_id, top_n, subset)))),
            'deviation': stddev_samp(COLUMNS(* EXCLUDE (config_id, top_n, subset)))
        } AS "\0"
    FROM query_table(scores_table)
    GROUP BY config_id, top_n, subset
),
metric_means AS (
    SELECT
        config_id,
        top_n,
        subset,
        metric,
        moment.users,
        moment.total / moment.users / 1e15 AS value,
        _hiersql.confidence_half_width(moment.deviation, moment.users) AS half_width
    FROM moments UNPIVOT (moment FOR metric IN (COLUMNS(* EXCLUDE (config_id, top_n, subset))))
    WHERE moment.users > 0
)
SELECT
    config_id,
    top_n,
    subset,
    metric,
    value,
    CASE WHEN users > 1 THEN greatest(value - half_width, 0) END AS low,
    CASE WHEN users > 1 THEN least(value + half_width, CASE WHEN metric = 'revenue' THEN NULL ELSE 1 END) END AS high,
    users::INTEGER AS users
FROM metric_means;

-- A response and the link that it is attributed to: the latest link of that title to that user whose response
-- window contains it. A response with a campaign or a kind matches only links with the same.
CREATE OR REPLACE VIEW _hiersql.attributed AS
WITH links AS (
    SELECT sends.*, sends.time + campaigns.response_window AS until
    FROM _hiersql.campaign_sends AS sends
    JOIN _hiersql.campaigns USING (campaign)
)
SELECT
    links.campaign, links.user_key, links.arm, links.kind, links.id,
    links.time AS sent_at, responses.time AS clicked_at
FROM _hiersql.campaign_responses AS responses
JOIN links ON links.user_key = responses.user_key AND links.id = responses.id
WHERE responses.time BETWEEN links.time AND links.until
    AND coalesce(responses.campaign, links.campaign) = links.campaign
    AND coalesce(responses.kind, links.kind) = links.kind
QUALIFY row_number() OVER (
    PARTITION BY responses.user_key, responses.id, responses.time, responses.campaign, responses.kind
    ORDER BY links.time DESC, links.campaign, links.kind
) = 1;
