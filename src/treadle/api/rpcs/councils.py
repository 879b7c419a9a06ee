from treadle.runtime.engine import Engine


class CouncilRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
