"""treadle skills."""

import os
from pathlib import Path

import click

from treadle._proto.treadle.v1 import library_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, json_option, server_option
from treadle.cli.output import CommandError, note, say, say_table
from treadle.cli.project import dir_option
from treadle.cli.remote import with_connection
from treadle.cli.saving import save_tree
from treadle.connection import Connection
from treadle.core.text import shorten


@click.group(cls=ListingGroup)
@server_option
@json_option
def skills() -> None:
    """List skills, and add one to a project."""


@skills.command("list")
@click.option(
    "--agent",
    type=TEXT,
    shell_complete=agent_names,
    default="",
    metavar="NAME",
    help="Only this agent's.",
)
@with_connection
async def list_skills(client: Connection, as_json: bool, agent: str) -> None:
    """List the server's skills with the agents that have them, and any broken files."""
    listed = await client.library.ListSkills(pb.ListSkillsRequest(agent=agent))
    if as_json:
        say_json(list(listed.skills))
    elif listed.skills:
        headings = "NAME", "VERSION", "TRIGGER", "RISK", "AGENTS", "DESCRIPTION"
        say_table(headings, map(_row, listed.skills))
    else:
        note("There are no skills. `treadle skills add` adds one.")
    for problem in listed.problems:
        note(problem, fg="yellow")


@skills.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@dir_option
@click.option("--force", is_flag=True, help="Replace files that differ.")
def add(paths: tuple[Path, ...], root: Path, force: bool) -> None:
    """Check skills and copy them into skills/, where a running server finds them.

    Each path is a YAML file, a SKILL.md, or a folder with any of these. It needs no server.
    """
    from treadle.cli.skill_copies import copies_of

    copies = copies_of([Path(os.path.abspath(path)) for path in paths], root)
    for problem in sorted(copies.problems):
        note(str(problem), fg="yellow" if problem.is_warning else "red")
    if not all(problem.is_warning for problem in copies.problems):
        raise CommandError("Nothing was added.")
    save_tree(root / "skills", copies.files, force=force)
    for skill in copies.skills:
        needs = ", ".join(skill.spec.tools.required_tools)
        say(
            f"Added {skill.name}." + (needs and f" While it is active, an agent also has: {needs}.")
        )


def _row(skill: pb.Skill) -> tuple[str, ...]:
    agents = ", ".join(
        name if mode == "lazy" else f"{name} ({mode})"
        for name, mode in sorted(skill.agents.items())
    )
    about = skill.version, skill.trigger, skill.risk_level
    return skill.name, *about, shorten(agents, 40), shorten(skill.description, 60)
