"""Benchmarks. Each module here is one, with an `async def run(...) -> Table`; see __main__."""
