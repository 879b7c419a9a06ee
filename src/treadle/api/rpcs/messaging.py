from treadle.runtime.engine import Engine


class MessagingRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Publish(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def Subscribe(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def Unsubscribe(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def ListTopics(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def GetTopicStats(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def SendAsync(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def SendAndReceive(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def PutSharedMemory(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def GetSharedMemory(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def DeleteSharedMemory(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def WatchSharedMemory(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def ListSharedMemoryKeys(self, request: object, call: object) -> None:
        raise NotImplementedError

    async def GetSharedMemoryStats(self, request: object, call: object) -> None:
        raise NotImplementedError
