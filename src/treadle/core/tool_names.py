"""Names that clients know too, apart from the journal's types, which take a while to import."""

GATE_TOOL = "workflow_gate"  # under which a gate's question is asked
