title: Change from one period to the next
description: Compare each month, week or year with the one before it.
category: analytics
backend_type: sql
use_cases:
  - month over month growth
  - year over year change
  - week over week change
  - compare with the previous period
parameters:
  - {name: table, required: true}
  - name: period
    required: true
    description: A whole number that grows by 1 each period, such as year * 12 + month
  - {name: amount, required: true}
templates:
  change:
    content: |
      WITH totals AS (
        SELECT {{period}} AS period_number, SUM({{amount}}) AS total
        FROM {{table}}
        GROUP BY {{period}}
      )
      SELECT cur.period_number, cur.total, prev.total AS previous_total,
             100.0 * (cur.total - prev.total) / NULLIF(ABS(prev.total), 0) AS percent_change
      FROM totals AS cur
      LEFT JOIN totals AS prev ON prev.period_number = cur.period_number - 1
      ORDER BY cur.period_number
best_practices: |
  Leave the running period out, or compare it with the same number of days of the one before.
  Say in which time zone a period begins.
common_errors:
  - error: A period is compared with one long before it
    cause: LAG takes the previous row, and a period without rows has none.
    solution: Join on the period's number, as the template does.
