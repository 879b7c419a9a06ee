"""What one revision may do that another may not."""

from treadle.registry.compiler import Built
from treadle.runtime.deployment import Deployment


def widenings(before: Built[Deployment] | None, after: Built[Deployment]) -> list[str]:
    had = before.agent.latest.kit.tools if before else {}
    return [f"New tool: {name}." for name in after.agent.latest.kit.tools if name not in had]
