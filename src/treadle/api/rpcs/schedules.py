from treadle.runtime.engine import Engine


class ScheduleRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
