"""The same random history on the store under test and on Treadle's SQLite store."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from treadle.store.sqlite import SqliteDatabase
from treadle.testing.store_contract.histories import History
from treadle.testing.store_contract.stores import Cases, opened

_STEPS_A_ROUND = 25


class Comparison(Cases):
    seeds: Sequence[int] = range(3)  # a history for each
    steps = 200

    def test_random_histories_give_what_sqlite_gives(self, tmp_path: Path) -> None:
        async def compare(seed: int, folder: Path) -> None:
            async with (
                opened(self.open, folder) as tested,
                opened(lambda path: SqliteDatabase(path, None), tmp_path / f"{seed}.db") as model,
            ):
                found, expected = History(tested, seed), History(model, seed)
                for step in range(1, self.steps + 1):
                    assert await found.step() == await expected.step(), f"{seed=} {step=}"
                    if step % _STEPS_A_ROUND == 0 or step == self.steps:
                        assert await found.state() == await expected.state(), f"{seed=} {step=}"

        for seed in self.seeds:
            (folder := tmp_path / str(seed)).mkdir()
            asyncio.run(compare(seed, folder))
