title: Retention by cohort
description: Group users by when they first came, and count how many come back in each later period.
category: analytics
backend_type: sql
use_cases:
  - cohort analysis
  - customer retention rate
  - how many users come back
  - churn by signup month
parameters:
  - {name: table, required: true, description: One row for each visit or order}
  - {name: user, required: true}
  - name: period
    required: true
    description: A whole number that grows by 1 each period, such as year * 12 + month
templates:
  retention:
    content: |
      WITH active AS (
        SELECT DISTINCT {{user}} AS who, {{period}} AS period_number FROM {{table}}
      ), counted AS (
        SELECT cohort, period_number - cohort AS age, COUNT(*) AS users
        FROM (
          SELECT period_number, MIN(period_number) OVER (PARTITION BY who) AS cohort FROM active
        ) AS marked
        GROUP BY cohort, period_number - cohort
      )
      SELECT cohort, age, users,
             100.0 * users / MAX(users) OVER (PARTITION BY cohort) AS percent_retained
      FROM counted
      ORDER BY cohort, age
best_practices: |
  Show each cohort's size beside its percentages: those of a small one are noise.
  An age that a cohort has not reached is unknown, and not zero.
common_errors:
  - error: The first cohort is huge
    cause: A date filter made old users look new.
    solution: Find each user's first period over all the data, and filter afterwards.
