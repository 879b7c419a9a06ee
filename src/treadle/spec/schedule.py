"""The keys of a workflow's schedule."""

from treadle.spec.fields import Spec


class ScheduleSpec(Spec):
    cron: str
    variables: dict[str, str] = {}


class SchedulerSpec(Spec):
    pass
