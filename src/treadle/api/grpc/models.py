class ModelRpcs:
    def __init__(self, engine: object) -> None: ...

    SwitchModel = ListAvailableModels = ListProviders = ABTest = None
