title: The top N of each group
description: Rank rows within each group, and keep the first few.
category: analytics
backend_type: sql
use_cases:
  - top products in each category
  - best sellers per region
  - highest value in each group
  - rank within a group
parameters:
  - {name: table, required: true}
  - {name: group, required: true}
  - {name: item, required: true, description: What is ranked}
  - {name: amount, required: true, description: What is summed}
  - {name: n, default: 3}
templates:
  ranked:
    content: |
      SELECT *
      FROM (
        SELECT {{group}}, {{item}}, SUM({{amount}}) AS total,
               RANK() OVER (PARTITION BY {{group}} ORDER BY SUM({{amount}}) DESC) AS place
        FROM {{table}}
        WHERE {{amount}} IS NOT NULL
        GROUP BY {{group}}, {{item}}
      ) AS ranked
      WHERE place <= {{n}}
      ORDER BY {{group}}, place
best_practices: |
  RANK keeps ties, so a group can have more than N rows. ROW_NUMBER gives exactly N, and needs a tie-breaker.
common_errors:
  - error: Only N rows in all
    cause: LIMIT applies to the whole result.
    solution: Filter on the rank in an outer query.
