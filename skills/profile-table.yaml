apiVersion: loom/v1
kind: Skill
metadata:
  name: profile-table
  title: Profiling a table
  description: Find out whether a table can be trusted before anyone reports from it.
  domain: data
trigger:
  mode: hybrid
  slash_commands: [/profile]
  keywords: [profile this table, check data quality, can I trust this data]
prompt:
  instructions: |
    Read the table's schema first. Then measure, with as few queries as you can:
    1. Rows, and the columns that should identify one. Do they?
    2. For each column: the share that is null or empty, the distinct values, the least and the greatest.
    3. Values that stand in for missing ones, such as 0, -1, 1970-01-01 and "N/A".
    4. Rows for each day or month. Look for gaps, doubled loads, and how recent the last row is.
    5. Keys that point to no row of the table that they refer to.
  constraints:
    - Change no data.
    - Give each finding as a count and a share, with the query that shows it.
    - Say so if you measured a sample.
  output_format: |
    One sentence on what the table is fit for. Then the findings, the worst first, each with what it
    would do to a sum, a count or a join.
tools:
  preferred_order: [describe_table, execute_query]
pattern_refs: [find_duplicates]
task_template:
  root_title: Profile the table
  ephemeral_on_deactivate: true
  steps:
    - title: Read the schema and find the key
    - {title: Measure each column, depends_on: [0]}
    - {title: Check dates and references, depends_on: [0]}
    - {title: Report, depends_on: [1, 2]}
