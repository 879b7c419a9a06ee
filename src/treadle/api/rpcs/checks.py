"""What the checks of an answer found, in the fields that Loom's messages have."""

import json
from dataclasses import asdict

from treadle.core.progress import Progress


def checks_metadata(progress: Progress) -> dict[str, str]:
    if (checks := progress.checks) is None:
        return {}
    figures = {f"checks.{name}": str(value) for name, value in checks.figures().items()}
    return {"checks": json.dumps(asdict(checks), ensure_ascii=False), **figures}


def guardrails_checked(progress: Progress) -> list[str]:
    ran = progress.checks.ran if progress.checks else ()
    return [*sorted(progress.tools.rules), *(f"checks.{name}" for name in ran)]
