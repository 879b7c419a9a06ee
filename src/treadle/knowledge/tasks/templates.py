"""The tasks that a skill brings along."""

from treadle.knowledge.tasks.labels import category_of, priority_of
from treadle.spec.skills import TaskTemplateSpec
from treadle.store.tasks.editing import Editing
from treadle.store.tasks.records import FINISHED, Details, Step


def key_of(skill: str) -> str:
    return f"skill:{skill}"


def steps_of(template: TaskTemplateSpec, skill: str, agent: str, *, may_nest: bool) -> list[Step]:
    """The root, if there is one, comes first."""
    kept, about = template.steps[: template.max_tasks], {"skill": skill}
    has_root = bool(kept and template.root_title and may_nest)
    steps = [Step(Details(template.root_title, metadata=about, author=agent))] * has_root
    for step in kept:
        details = Details(
            step.title,
            objective=step.objective,
            acceptance_criteria=step.acceptance_criteria,
            estimated_effort=step.estimated_effort,
            priority=priority_of(step.priority),
            category=category_of(step.category),
            tags=step.tags,
            metadata=about,
            author=agent,
        )
        after = sorted({index + has_root for index in step.depends_on if 0 <= index < len(kept)})
        steps.append(Step(details, after, 0 if has_root else None))
    return steps


def cancel(editing: Editing, session: int, skill: str) -> None:
    tasks = editing.receipt(session, key_of(skill)) or []
    if unfinished := [task for task in tasks if task.status not in FINISHED]:
        editing.drop_receipt(session, key_of(skill))
    for task in unfinished:
        editing.move(task.number, "cancelled", f"The skill {skill} ended.")
