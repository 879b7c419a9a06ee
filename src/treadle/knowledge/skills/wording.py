"""How skills read to the model."""

from collections.abc import Collection, Iterable, Iterator

from treadle.context import tokens
from treadle.core.model import rough_tokens
from treadle.core.records import digest_of
from treadle.core.text import shorten
from treadle.knowledge.skills.binding import Bound
from treadle.spec.skills import MANAGE_SKILLS, SkillSpec

_CUT = f'[That is only its start. Get the rest from {MANAGE_SKILLS}, with the action "read".]'
_FILES_NAMED = 40


def menu(skills: Collection[Bound], limit: int) -> str:
    """Within about `limit` tokens: first with shorter descriptions, then with fewer skills."""
    if not (offered := [each for each in skills if not each.is_always]):
        return ""
    for length in (1_024, 300, 100):
        lines = [f"- {line_of(each, length)}" for each in offered]
        if rough_tokens("\n".join(lines)) <= limit:
            break
    kept = [line for line in lines if (limit := limit - rough_tokens(line)) >= 0]
    more = [f'- {len(lines) - len(kept)} more, which the action "list" shows'] * (kept != lines)
    heading = f"Skills. When one fits the request, load it with {MANAGE_SKILLS} before you answer."
    return "\n".join([heading, *kept, *more])


def line_of(bound: Bound, length: int) -> str:
    about = bound.skill.spec.metadata
    return f"{bound.name}: {shorten(about.description or about.title, length)}".removesuffix(": ")


def body_of(spec: SkillSpec) -> str:
    return "\n\n".join(filter(None, _parts(spec)))


def shown(bound: Bound, limit: int, skills: Collection[str], patterns: Collection[str]) -> str:
    """Blocks. In `limit` tokens, naming only those `skills` and `patterns` that the agent has."""
    spec, approved = bound.skill.spec, ""
    if bound.skill.is_risky:  # so that any edit changes the text, and needs another approval
        whole = spec.model_dump_json() + repr(sorted(bound.references.items()))
        approved = f", as a person approved it (edition {digest_of(whole.encode())[:12]})"
    head = f'[The skill "{bound.name}" is active{approved}. Follow it wherever it applies.]'
    pointers = {
        "Tools that it needs": spec.tools.required_tools,
        "Tools to prefer, in order": spec.tools.preferred_order,
        "Related skills": [name for name in spec.skill_refs if name in skills],
        "Patterns, for load_pattern": [name for name in spec.pattern_refs if name in patterns],
        f'Its files, for {MANAGE_SKILLS} "read"': list(bound.references)[:_FILES_NAMED],
    }
    foot = "\n".join(f"{label}: {', '.join(names)}" for label, names in pointers.items() if names)
    foot = tokens.fit(foot, limit // 4)
    body, room = body_of(spec), limit - tokens.count(f"{head}\n\n{_CUT}\n\n{foot}") - 4
    if not tokens.fits(body, room := min(room, spec.max_prompt_tokens or room)):
        start = tokens.fit(body, room)
        body = f"{start.rpartition(chr(10))[0] or start}\n{_CUT}"
    return "\n\n".join(filter(None, (f"{head}\n{body}", foot)))


def is_cut(text: str) -> bool:
    return _CUT in text


def _parts(spec: SkillSpec) -> Iterator[str]:
    prompt = spec.prompt
    yield spec.metadata.title and f"# {spec.metadata.title}"
    yield prompt.instructions.strip()
    yield _section("Rules", (f"- {rule}" for rule in prompt.constraints))
    yield _section("The form of the answer", [prompt.output_format.strip()])
    for each in prompt.examples:
        said = {"User": each.user_input, "Answer": each.expected_output, "Why": each.explanation}
        yield _section("Example", (f"{who}: {text.strip()}" for who, text in said.items() if text))


def _section(title: str, lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    return text and f"## {title}\n{text}"
