"""A short `make torture`."""

import pytest
from torture import Torture
from torture_replicas import ReplicaTorture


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


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_replicas_lose_and_repeat_nothing_whatever_fails(tmp_path):
    figures = await ReplicaTorture(tmp_path, seed=1).run(kills=12)

    assert figures["resumptions"] and figures["schedule slots run"] and figures["takeovers timed"]
