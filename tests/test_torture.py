"""A short `make torture`."""

import pytest
from torture import Torture


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_kills_under_load_lose_nothing_and_repeat_nothing(tmp_path):
    figures = await Torture(tmp_path, seed=1).run(kills=25)

    for reached in (
        "resumptions",
        "unkeyed turns interrupted",
        "outcomes unknown",
        "folds",
        "workflow steps",
    ):
        assert figures[reached], f"the run was too gentle: {figures}"
