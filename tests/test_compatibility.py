"""What users rely on, against tests/baseline/. `make lint` checks the .proto files against it."""

import json
import shutil

import pytest
import stored_database
import surface
from cli_support import client_of


def test_no_public_name_is_removed_or_changed_and_new_ones_are_recorded():
    recorded, present = set(surface.FILE.read_text().splitlines()), set(surface.surface())

    assert sorted(recorded - present) == [], "Users rely on these. Keep them working."
    assert sorted(present - recorded) == [], "To support these for good, run: make baseline"


def test_a_store_of_this_format_is_kept():
    assert stored_database.current_file().exists(), "run: make baseline"


def as_far_as(old, new):
    """`new`, without the fields that were added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", sorted(stored_database.FOLDER.glob("store-*.db")), ids=lambda file: file.stem
)
async def test_a_stored_database_reads_back_whole_and_goes_on(file, tmp_path, model):
    record = json.loads(file.with_suffix(".json").read_text())
    server = stored_database.server_in(tmp_path, model, record["files"], record["token"])
    server.data.mkdir()
    shutil.copyfile(file, server.data / "treadle.db")
    model.will("It left on Monday.")

    async with server:
        for name, fields, replies in record["reads"]:
            read = await stored_database.rpc(server, name, fields)
            assert as_far_as(replies, read) == replies, name
        (found,) = await stored_database.rpc(server, "SearchSessions", {"query": "parcel"})
        turn = await server.client.ask("When?", session="order")
        await client_of(server)(
            "db", "verify", "--dir", str(server.root), "--data", str(server.data)
        )

    assert found["hits"][0]["passage"] == "Your parcel has shipped."
    assert turn.text == "It left on Monday."
    assert stored_database.SUMMARY in json.dumps(model.requests[0].body)
