"""A teacher takes a student through a curriculum."""

from statistics import fmean
from typing import Any

from treadle.spec.flows import LessonSpec, TeachingSpec
from treadle.teams.flows.grading import Grade, grade
from treadle.teams.prompts import listed, paragraphs
from treadle.teams.run import Outcome, Run, result_of

_EXERCISES = {
    "quiz": "Then ask a few questions that test it.",
    "practical": "Then set a task in which it has to be applied.",
    "teacher_review": "Then ask the student to explain it in their own words.",
    "self_assessment": "Then ask the student to explain it in their own words.",
}


async def teacher_student(run: Run, keys: TeachingSpec) -> Outcome:
    objective, results = f"The objective: {run.fill(keys.objective)}", list[dict[str, Any]]()
    lessons = keys.steps or (LessonSpec(name=keys.objective),)
    taught = [
        await _teach(run.within(f"step-{number}"), keys, lesson, objective, results)
        for number, lesson in enumerate(lessons, 1)
    ]
    grades = [
        f"{each['step_name']}: {each['mastery_score']:g}. {each['assessment_result']}"
        for each in taught
    ]
    record = paragraphs(objective, listed("The grades, from 0 to 1", grades))
    reflection = await run.must(
        "reflection", keys.student_agent_id, f"{record}\n\nSay what you have learnt."
    )
    prompt = f"{record}\n\nThe student says:\n{reflection.text}\n\nWrite your final assessment."
    assessment = await run.must("assessment", keys.teacher_agent_id, prompt)
    concepts: dict[bool, list[str]] = {True: [], False: []}
    for lesson, each in zip(lessons, taught, strict=True):
        concepts[each["mastery_score"] >= keys.mastery_threshold] += lesson.concepts or [
            each["step_name"]
        ]
    score = fmean(each["mastery_score"] for each in taught)
    details = {
        "achievement_score": score,
        "steps": taught,
        "concepts_mastered": concepts[True],
        "improvement_areas": concepts[False],
        "teacher_assessment": assessment.text,
        "student_reflection": reflection.text,
    }
    results += [result_of(reflection), result_of(assessment)]
    metadata: dict[str, object] = {"step_count": len(lessons), "achievement_score": round(score, 3)}
    return Outcome(assessment.text, results, metadata, {"teacher_student_result": details})


async def _teach(
    run: Run, keys: TeachingSpec, lesson: LessonSpec, objective: str, results: list[dict[str, Any]]
) -> dict[str, Any]:
    teacher, student, name = keys.teacher_agent_id, keys.student_agent_id, run.fill(lesson.name)
    subject = paragraphs(
        objective,
        f"This step: {name}",
        listed("Its concepts", list(map(run.fill, lesson.concepts))),
    )
    criteria = (
        lesson.success_criteria and f"What counts as mastery: {run.fill(lesson.success_criteria)}"
    )
    examples = listed("Examples to use", list(map(run.fill, lesson.examples)))
    grader = student if keys.assessment == "self_assessment" else teacher
    given, questions, answers = Grade(0, []), [], []
    for number in range(1, keys.iterations_per_step + 1):
        missed = listed("What the student got wrong last time", given.problems)
        prompt = paragraphs(subject, examples, missed, f"Teach this. {_EXERCISES[keys.assessment]}")
        taught = await run.must(f"try-{number}/teach", teacher, prompt)
        done = await run.must(f"try-{number}/answer", student, f"Your teacher says:\n{taught.text}")
        prompt = paragraphs(
            subject, criteria, f"The lesson:\n{taught.text}", f"Grade this answer:\n{done.text}"
        )
        given, graded = await grade(run, f"try-{number}/grade", grader, prompt)
        results += [result_of(taught), result_of(done, given.score), result_of(graded)]
        questions.append(taught.text)
        answers.append(done.text)
        if given.score >= keys.mastery_threshold:
            break
    return {
        "step_name": name,
        "iterations": len(answers),
        "mastery_score": given.score,
        "questions": questions,
        "answers": answers,
        "assessment_result": given.remark,
    }
