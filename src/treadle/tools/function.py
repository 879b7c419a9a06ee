"""Python functions as tools."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import pydantic
import pydantic_core
from msgspec import Struct
from pydantic.fields import FieldInfo

from treadle.core.model import ToolSchema
from treadle.core.text import well_formed
from treadle.core.tool import Action, Contract, Output, ToolContext, ToolError
from treadle.spec.tools import ContractSpec
from treadle.tools.threads import ToolThreads

if TYPE_CHECKING:
    from docstring_parser import Docstring

F = TypeVar("F", bound=Callable[..., Any])
OPTIONS = "__treadle_tool__"
_MAX_ERRORS_SHOWN = 10
_SECRETS = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)


class ToolOptions(Struct, frozen=True):
    name: str | None = None
    description: str | None = None
    contract: Contract = Contract()
    output: Any = None
    compensate: Callable[..., Any] | None = None


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    sequential: bool = False,
    read_only: bool = False,
    idempotent: bool = False,
    requires_approval: bool = False,
    lazy: bool = False,
    hidden: bool = False,
    retries: int | None = None,
    timeout: float | None = None,
    cost: float = 0,
    max_cost: float | None = None,
    output: Any = None,
    compensate: str | Callable[..., Any] | None = None,
    on_unknown: Literal["report", "ask"] = "report",
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    output: Any = None,
    compensate: str | Callable[..., Any] | None = None,
    **terms: Any,
) -> F | Callable[[F], F]:
    """Offer a function, sync or async, as a tool. It stays an ordinary function.

    The model's schema comes from the type hints and the docstring. An argument of the type
    ToolContext is filled in by the server. The other options are the tool's contract.
    """
    try:
        checked = ContractSpec(**terms).model_dump(exclude_unset=True) if terms else {}
    except pydantic.ValidationError as invalid:
        raise TypeError(f"@treadle.tool: {_reasons(invalid)}") from None
    contract = Contract(**checked, compensate=compensate if isinstance(compensate, str) else None)
    undo = None if isinstance(compensate, str) else compensate

    def mark(function: F) -> F:
        if not callable(function):
            raise TypeError('@treadle.tool takes its options by name, as in name="refund"')
        setattr(function, OPTIONS, ToolOptions(name, description, contract, output, undo))
        return function

    return mark if function is None else mark(function)


class FunctionTool:
    aliases = ()

    def __init__(
        self,
        function: Callable[..., Any],
        threads: ToolThreads,
        name: str = "",
        module: object = None,
    ) -> None:
        """Raises if the signature cannot be described to a model."""
        options: ToolOptions = getattr(function, OPTIONS, ToolOptions())
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a tool returns its result, and cannot yield")
        docs = _docstring_of(function)
        self._function, self._threads = function, threads
        self._module = module  # stays importable for as long as a tool of it lives
        self._signature = inspect.signature(function)
        self._is_async = inspect.iscoroutinefunction(function)
        hints = get_type_hints(function, include_extras=True)
        self._trusted = [
            each for each in self._signature.parameters if _is_context(hints.get(each))
        ]
        self._asked = {
            each: parameter
            for each, parameter in self._signature.parameters.items()
            if each not in self._trusted
        }
        self._arguments = _arguments_model(function, self._asked, hints, docs)
        summary = "\n\n".join(filter(None, (docs.short_description, docs.long_description)))
        self.schema = ToolSchema(
            name or options.name or function.__name__,
            well_formed(options.description or summary),
            self._arguments.model_json_schema(schema_generator=_WithoutTitles),
        )
        self.contract = options.contract
        if options.output is not None:
            schema = pydantic.TypeAdapter(options.output).json_schema(mode="serialization")
            self.contract = replace(self.contract, output_schema=schema)
        if options.compensate:
            undo = FunctionTool(options.compensate, threads, module=module)
            self.contract = replace(self.contract, compensate=undo)

    def prepare(self, arguments: dict[str, Any]) -> Action:
        try:
            valid = self._arguments.model_validate_json(pydantic_core.to_json(arguments))
            # An Iterable is checked lazily, and would be used up by being judged.
            whole = [list(v) if isinstance(v, Iterator) else v for v in vars(valid).values()]
        except pydantic.ValidationError as invalid:
            why = f"invalid_arguments: {_reasons(invalid)}. The tool did not run."
            raise ToolError(why) from None
        values = dict(zip(self._asked, whole, strict=True))
        secrets = {k: v.get_secret_value() for k, v in values.items() if isinstance(v, _SECRETS)}
        judged = pydantic_core.to_jsonable_python(
            values | secrets, fallback=str, inf_nan_mode="strings", bytes_mode="utf8"
        )
        return Action(judged, lambda context: self._run(values, context), secrets.keys())

    async def _run(self, values: dict[str, Any], context: ToolContext) -> str | Output:
        call = self._signature.bind_partial()
        call.arguments.update(values | dict.fromkeys(self._trusted, context))

        def begin() -> str | Output | Awaitable[object]:
            result = self._function(*call.args, **call.kwargs)
            return result if inspect.isawaitable(result) else _as_text(result)

        result = begin() if self._is_async else await self._threads.run(begin)
        return result if isinstance(result, str | Output) else _as_text(await result)


def _docstring_of(function: Callable[..., Any]) -> "Docstring":
    import docstring_parser

    return docstring_parser.parse(inspect.getdoc(function) or "")


def _reasons(invalid: pydantic.ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
        for error in invalid.errors()[:_MAX_ERRORS_SHOWN]
    )


def _is_context(hint: Any) -> bool:
    if get_origin(hint) in (Annotated, Union, UnionType):
        return any(map(_is_context, get_args(hint)))
    return hint is ToolContext


def _arguments_model(
    function: Callable[..., Any],
    parameters: dict[str, inspect.Parameter],
    hints: dict[str, Any],
    docs: "Docstring",
) -> type[pydantic.BaseModel]:
    described = {parameter.arg_name: parameter.description for parameter in docs.params}
    fields: dict[str, Any] = {}
    for index, (name, parameter) in enumerate(parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"a model cannot fill in *{name}: give each argument a name")
        # Aliases let an argument have any name, also one that pydantic keeps for itself.
        notes: list[FieldInfo] = [pydantic.Field(alias=name)]
        if description := described.get(name):
            notes.append(pydantic.Field(description=description))
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"argument_{index}"] = (Annotated[(hints.get(name, Any), *notes)], default)
    config = pydantic.ConfigDict(extra="forbid")
    return pydantic.create_model(
        "Arguments", __config__=config, __module__=function.__module__, **fields
    )


class _WithoutTitles(pydantic.json_schema.GenerateJsonSchema):
    """Titles only repeat the names, and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        described = super().model_schema(schema)
        described.pop("title", None)
        return described


def _as_text(result: object) -> str | Output:
    if isinstance(result, Output):
        return result
    if isinstance(result, str):
        return well_formed(str(result))
    if isinstance(result, bytes | bytearray):
        return result.decode(errors="backslashreplace")
    try:
        return pydantic_core.to_json(result, fallback=str, inf_nan_mode="strings").decode()
    except (pydantic_core.PydanticSerializationError, UnicodeError):
        return well_formed(repr(result))  # it holds raw bytes, a lone surrogate or itself
