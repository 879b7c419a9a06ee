"""`extends` and `parameters`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from treadle.spec.conform import conform
from treadle.spec.fields import Prose, Spec
from treadle.spec.layouts import Document
from treadle.spec.problems import Place, Report, did_you_mean, rejected
from treadle.spec.tree import Items, Map, Text, describe, typed_scalar
from treadle.spec.variables import Variables, has_placeholder

FindTemplate = Callable[[Text], Document]  # raises SpecError
_MAX_CHAIN, _MAX_PARAMETERS = 32, 100
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("int", "integer"), (int,)),
    **dict.fromkeys(("float", "number"), (int, float)),
    **dict.fromkeys(("bool", "boolean"), (bool,)),
}


class ParameterSpec(Spec):
    name: str = Field(description="Fills `{{name}}` and `${name}`.")
    type: str = Field("string", description="`int`, `float` and `bool` are checked.")
    required: bool = Field(False, description="The agent must give a value.")
    default: str = Field("", description="Its value, unless the agent or a variable gives one.")
    description: Annotated[str, Prose()] = Field("", description="Shown if it lacks a value.")


@dataclass(frozen=True)
class _Parameter:
    place: Place
    spec: ParameterSpec
    default: Text | None


def lineage(document: Document, find: FindTemplate) -> list[Document]:
    """The document and its templates, the most basic first."""
    chain = [document]
    while (parent_name := chain[-1].extends) is not None:
        parent = find(parent_name)
        if any(parent is earlier for earlier in chain) or len(chain) > _MAX_CHAIN:
            names = " -> ".join(str(link.name) for link in (*chain, parent))
            raise rejected(
                parent_name.place, f'templates go round or too deep: {names}. Drop an "extends".'
            )
        chain.append(parent)
    return chain[::-1]


def merged_body(chain: Sequence[Document]) -> Map:
    """A child's keys win. Blocks such as `llm` merge key by key, one level deep."""
    body = chain[0].body.without()
    for child in (document.body for document in chain[1:]):
        body.place = child.place
        for key, value in child.items():
            inherited = body.get(key)
            if isinstance(value, Map) and isinstance(inherited, Map):
                body.put(key, inherited.overlaid(value), child.places[key])
            elif value not in (None, ""):
                body.take(child, key)
    return body


def with_parameters(chain: Sequence[Document], variables: Variables, report: Report) -> Variables:
    """Each parameter takes the nearest given value, else the environment's, else its default."""
    declared = declarations(chain, report)
    values: dict[str, Text] = {}
    for document in chain:
        if isinstance(document.parameters, Map):
            values |= _given(document.parameters, declared, report)
    for name, parameter in declared.items():
        if name in values:
            pass
        elif variables.is_readable(name) and name in variables.environ:
            values[name] = Text(f"${{{name}}}", parameter.place)
        elif parameter.spec.required:
            report.error(
                chain[-1].place,
                f'the parameter "{name}" ({parameter.place}) needs a value. '
                f'Add "parameters: {{{name}: ...}}". {parameter.spec.description[:200]}'.rstrip(),
            )
        else:
            values[name] = parameter.default or Text("", parameter.place)
        if name in values:
            _check_type(name, values[name], parameter.spec.type, report)
    return replace(variables, parameters=values)


def declarations(chain: Sequence[Document], report: Report) -> dict[str, _Parameter]:
    declared: dict[str, _Parameter] = {}
    for document in chain:
        listed = document.parameters
        if isinstance(listed, Text):
            report.error(listed.place, f'"parameters" must hold keys, not {describe(listed)}.')
        items = listed if isinstance(listed, Items) else Items(document.place)
        if len(items) > _MAX_PARAMETERS:
            raise rejected(items.place, f'"parameters" may list {_MAX_PARAMETERS}. Take some out.')
        for item in items:
            if not isinstance(item, Map):
                raise rejected((item or document).place, 'each parameter needs a "name".')
            spec, default = conform(item, ParameterSpec, None, report), item.get("default")
            written = Text(spec.default, default.place) if isinstance(default, Text) else None
            name, parameter = spec.name, _Parameter(item.place, spec, written)
            first = declared.setdefault(name, parameter)
            if first.default is None:
                declared[name] = replace(first, default=parameter.default)
            elif parameter.default not in (None, first.default):
                report.warn(
                    item.place,
                    f'the default of "{name}" at {first.place} wins over this one. '
                    f'To change it, write "parameters: {{{name}: ...}}".',
                )
    return declared


def _given(values: Map, declared: dict[str, _Parameter], report: Report) -> dict[str, Text]:
    given = {}
    for name, value in values.items():
        place = values.places[name]
        if name not in declared:
            hint = did_you_mean(name, declared) or " Declare it in the template, or delete it."
            report.error(place, f'no template has a parameter "{name}".{hint}')
        elif isinstance(value, Text):
            given[name] = value
        else:
            report.error(place, f'the parameter "{name}" must be text, not {describe(value)}.')
    return given


def _check_type(name: str, value: Text, kind: str, report: Report) -> None:
    checkable = kind in _TYPES and value and not has_placeholder(value)
    if checkable and type(typed_scalar(value)) not in _TYPES[kind]:
        report.error(value.place, f'the parameter "{name}" must be {kind}, not {describe(value)}.')
