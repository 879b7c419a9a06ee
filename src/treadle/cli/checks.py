"""treadle checks add."""

import json
from pathlib import Path
from typing import Any

import click

from treadle.cli.journal_formats import journal_lines
from treadle.cli.json_output import say_json
from treadle.cli.options import NAME, server_option
from treadle.cli.output import CommandError, note, say
from treadle.cli.project import dir_option
from treadle.cli.remote import with_connection
from treadle.cli.revisions import deployment_of
from treadle.cli.saving import writing
from treadle.connection import Connection
from treadle.core.text import shorten
from treadle.core.tool import OF_THE_SESSION
from treadle.spec import yaml_patch
from treadle.spec.layouts import parse_file
from treadle.spec.limits import Limits
from treadle.spec.saving import saving

_RUBRIC_CHARACTERS = 4_000
Case = dict[str, Any]


@click.group()
@server_option
def checks() -> None:
    """Write an agent's checks. `treadle check` runs them."""


@checks.command()
@click.option("--from", "session", type=NAME, required=True, metavar="SESSION", help="Its id.")
@click.option("--name", type=NAME, help="Of the check.  [default: from SESSION]")
@click.option(
    "--contains",
    type=NAME,
    multiple=True,
    metavar="TEXT",
    help="Expect this in the last answer.  [default: a judge compares it with the recorded one]",
)
@click.option(
    "--to",
    "file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The agent's file.  [default: the one in DIR that the server names]",
)
@click.option("--dry-run", is_flag=True, help="Print the case, and change no file.")
@dir_option
@with_connection
async def add(
    client: Connection,
    as_json: bool,
    session: str,
    name: str | None,
    contains: tuple[str, ...],
    file: Path | None,
    dry_run: bool,
    root: Path,
) -> None:
    """Turn a real conversation into a case in its agent's file.

    The case holds the user's messages and the tool results in the clear, so read it.
    """
    entries = [json.loads(line) async for line in journal_lines(client, session)]
    turns = _completed_turns(entries)
    if not turns:
        raise CommandError(f"{session} has no completed turn since its last reset.")
    case = _escaped(_case(turns, name or shorten(f"from {session}", 100), contains))
    if not dry_run:
        source = "" if file else (await deployment_of(client, turns[-1][0]["agent_id"])).source
        if not (file or (source and (root / source).is_file())):
            raise CommandError(
                f"The agent's file is not in {root}. Name it with --to, or use --dry-run."
            )
        _add_to(file := file or root / source, case)
        note(f'Added "{case["name"]}" to {file}. It holds what the user and the tools said.')
    if as_json:
        say_json(case)
    elif dry_run:
        say(yaml_patch.list_text(case), end="")


def _completed_turns(entries: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Each from its `started` entry on."""
    turns: dict[int, list[dict[str, Any]]] = {}
    for entry in entries:
        if entry["kind"] == "reset":
            turns.clear()
        elif entry["kind"] == "started" or entry["turn"] in turns:
            turns.setdefault(entry["turn"], []).append(entry)
    return [each for each in turns.values() if each[-1].get("outcome") == "completed"]


def _case(turns: list[list[dict[str, Any]]], name: str, contains: tuple[str, ...]) -> Case:
    questions = [turn[0]["question"] for turn in turns]
    if any(each.get("images") or each.get("context") for each in questions):
        note("A case holds no images and no context, so those are left out.", fg="yellow")
    texts = [each["text"] for each in questions]
    stubs = [stub for turn in turns for stub in _stubs(turn)]
    answer = [e.get("text", "") for e in turns[-1] if e["kind"] in ("reply", "concluded")][-1]
    expect: Case = {"calls": list(dict.fromkeys(stub["tool"] for stub in stubs))} if stubs else {}
    if contains:
        expect["contains"] = list(contains)
    else:
        recorded = shorten(answer, _RUBRIC_CHARACTERS)
        expect["judge"] = f"The last answer says the same as this one, in any words: {recorded}"
    return {
        "name": name,
        "input": texts if len(texts) > 1 else texts[0],
        **({"tool_results": stubs} if stubs else {}),
        "expect": expect,
    }


def _stubs(turn: list[dict[str, Any]]) -> list[Case]:
    """In the model's order. They name no arguments, as a model may word those otherwise."""
    results = {each["call_id"]: each for each in turn if each["kind"] == "tool_result"}
    return [
        {"tool": result["name"], "result" if result["outcome"] == "ok" else "error": result["text"]}
        for entry in turn
        for call in entry.get("calls", ())
        if (result := results.get(call["id"]))
        and result["outcome"] != "skipped"
        and result["name"] not in OF_THE_SESSION
    ]


def _escaped(value: Any) -> Any:
    """What a user wrote must not read the server's variables."""
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    return (
        [_escaped(each) for each in value]
        if isinstance(value, list)
        else value.replace("${", "$${")
    )


def _add_to(file: Path, case: Case) -> None:
    by_hand = "Run this with --dry-run, and paste the case under `checks`."
    with writing(file):
        before = file.read_bytes()
        try:
            document = yaml_patch.load(text := before.decode())
            block = "spec" if "spec" in document else "agent"
            after = yaml_patch.appended(text, block, "checks", case).encode()
        except (yaml_patch.CannotPatch, UnicodeError):
            raise CommandError(
                f"{file} is laid out in a way that cannot be added to. {by_hand}"
            ) from None
        own = document[block].get("checks", ())
        if any(isinstance(each, dict) and each.get("name") == case["name"] for each in own):
            raise CommandError(f'{file} has a check "{case["name"]}" already. Give another --name.')
        if not own and ("extends" in document or "extends" in document[block]):
            note("This list takes the place of any `checks` in the agent's template.", fg="yellow")
        if problems := [
            p for p in parse_file(file.name, after, Limits()).problems if not p.is_warning
        ]:
            raise CommandError(f"Nothing was added, as the file would be rejected: {problems[0]}")
        with saving(file.resolve(), after, mode=0o644):
            pass
