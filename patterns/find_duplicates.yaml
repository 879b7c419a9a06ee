title: Finding and dropping duplicate rows
description: Find the rows that share a key, and keep only the newest of each.
category: data_quality
backend_type: sql
use_cases:
  - find duplicate rows
  - remove duplicates
  - deduplicate a table
  - latest row for each key
parameters:
  - {name: table, required: true}
  - {name: key, required: true, description: The columns that should identify a row}
  - {name: newest, description: A column that grows with time}
templates:
  count:
    content: |
      SELECT {{key}}, COUNT(*) AS copies
      FROM {{table}}
      GROUP BY {{key}}
      HAVING COUNT(*) > 1
      ORDER BY copies DESC
  keep_newest:
    content: |
      SELECT *
      FROM (
        SELECT t.*, ROW_NUMBER() OVER (PARTITION BY {{key}} ORDER BY {{newest}} DESC) AS copy_number
        FROM {{table}} AS t
      ) AS numbered
      WHERE copy_number = 1
best_practices: |
  Look at a few of the groups before you drop any: they may be versions, and not copies.
  Add a unique column to ORDER BY, or a tie keeps another row on each run.
common_errors:
  - error: One huge group
    cause: GROUP BY puts all null keys together.
    solution: Count them apart, with IS NULL.
  - error: Copies are missed
    cause: They differ in case or in spaces.
    solution: Group by LOWER(TRIM(column)).
