"""Checking the agents that workflows name, which no one file can tell."""

from collections.abc import Iterator, Mapping

from treadle.spec.problems import Problem, did_you_mean
from treadle.spec.project import Definition


def casting_problems(
    definitions: Mapping[str, Definition], ids: Mapping[str, str]
) -> Iterator[tuple[str, Problem]]:
    """Each with its workflow's name. `ids` gives the names of the agents by their ids."""
    named = {
        name: {ids.get(member, str(member)): member for member in each.workflow.members}
        for name, each in definitions.items()
        if each.workflow
    }
    for name, members in named.items():
        for member, written in members.items():
            if member not in definitions:
                hint = did_you_mean(member, definitions) or " A run fails until there is one."
                message = f'no file defines a valid agent "{member}".{hint}'
                yield name, Problem(written.place, message, is_warning=True)
            elif way := _way(named, member, name):
                message = (
                    f"the workflow runs itself: {' -> '.join([name, *way])}. Name another agent."
                )
                yield name, Problem(written.place, message)


def _way(named: Mapping[str, Mapping[str, object]], start: str, goal: str) -> list[str]:
    ways, waiting = {start: [start]}, [start]
    while waiting and goal not in ways:
        name = waiting.pop(0)
        for member in named.get(name, {}).keys() - ways.keys():
            ways[member] = [*ways[name], member]
            waiting.append(member)
    return ways.get(goal, [])
