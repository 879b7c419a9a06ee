from treadle.runtime.engine import Engine


class ScheduleRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def ScheduleWorkflow(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def UpdateScheduledWorkflow(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def GetScheduledWorkflow(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def ListScheduledWorkflows(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def DeleteScheduledWorkflow(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def TriggerScheduledWorkflow(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def PauseSchedule(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def ResumeSchedule(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def GetScheduleHistory(self, request: object, call: object) -> None:
        raise NotImplementedError
