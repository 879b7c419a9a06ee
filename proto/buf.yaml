version: v2
lint:
  use:
    - STANDARD
  # Loom fixed these names, and its clients depend on them.
  ignore_only:
    ENUM_VALUE_PREFIX:
      - loom/v1/agent.proto
      - loom/v1/pattern.proto
      - loom/v1/workflow_pattern.proto
    RPC_REQUEST_RESPONSE_UNIQUE:
      - loom/v1/loom.proto
    RPC_REQUEST_STANDARD_NAME:
      - loom/v1/loom.proto
      - loom/v1/task.proto
    RPC_RESPONSE_STANDARD_NAME:
      - loom/v1/loom.proto
      - loom/v1/task.proto
      - loom/v1/graph_memory.proto
breaking:
  use:
    - FILE
