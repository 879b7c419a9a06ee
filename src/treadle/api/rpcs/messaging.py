from treadle.runtime.engine import Engine


class MessagingRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
