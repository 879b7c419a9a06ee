"""What waits for what on one board.

A task waits for its dependencies, for its subtasks, and for the dependencies of its ancestors.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from treadle.store.tasks.records import id_of, refusal

_LONGEST_PATH = 20


class Graph:
    def __init__(
        self,
        parents: Mapping[int, int],
        unfinished: Collection[int],
        dependencies: Iterable[tuple[int, int]],
    ) -> None:
        self._parents, self.unfinished = parents, unfinished
        self._needs: dict[int, list[int]] = defaultdict(list)
        self._children: dict[int, list[int]] = defaultdict(list)
        for task, other in dependencies:
            self._needs[task].append(other)
        for task, parent in parents.items():
            self._children[parent].append(task)

    def lineage(self, task: int) -> Iterator[int]:
        """Itself and its ancestors. There must be no cycle."""
        while task:
            yield task
            task = self._parents.get(task, 0)  # a parent may be gone while its user is erased

    def family(self, task: int) -> list[int]:
        """Itself and its descendants. There must be no cycle."""
        found = [task]
        for each in found:
            found += self._children[each]
        return found

    def blockers(self, task: int) -> list[int]:
        needed = (other for each in self.lineage(task) for other in self._needs[each])
        return sorted(each for each in {*needed, *self._children[task]} if each in self.unfinished)

    def waiting(self) -> set[int]:
        needy = {task for task, others in self._needs.items() if self._any_unfinished(others)}
        return {
            task
            for task in self.unfinished
            if self._any_unfinished(self._children[task]) or needy.intersection(self.lineage(task))
        }

    def require_no_cycle(self) -> None:
        """Finished tasks count too, as they may be reopened."""
        # The node -n stands for what n hands down, so that the edges stay few.
        edges = {task: [-task, *self._children[task]] for task in self._parents}
        for task, parent in self._parents.items():
            edges[-task] = [*self._needs[task], -parent]
        try:
            TopologicalSorter(edges).prepare()
        except CycleError as error:
            nodes = error.args[1][:0:-1]
            ring = [each for each in nodes if each > 0] or [-each for each in nodes[::-1]]
            shown = [*map(id_of, ring[:_LONGEST_PATH]), *["…"] * (len(ring) > _LONGEST_PATH)]
            raise refusal(
                "That would make a cycle, in which each task waits for the next: "
                f"{' → '.join([*shown, shown[0]])}. A parent waits for its subtasks, and they "
                "wait for whatever it depends on. Nothing was changed."
            ) from None

    def require_depth(self, tasks: Iterable[int], most: int) -> None:
        if any(len(list(self.lineage(task))) > most for task in tasks):
            raise refusal(f"Tasks may nest only {most} deep (max_depth). Choose a higher parent.")

    def _any_unfinished(self, tasks: Iterable[int]) -> bool:
        return any(each in self.unfinished for each in tasks)
