"""Functions of the calling program, as tools of a run."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Generic, Literal, ParamSpec, TypeVar, overload

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict, Unpack, get_type_hints

from .errors import RepriseError, ToolError
from .shapes import Object

P = ParamSpec("P")
R = TypeVar("R")

effect_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("effect_id", default=None)


def idempotency_key() -> str:
    """Of the write that this tool is carrying out. It is the same when a write is resent."""
    if key := effect_id.get():
        return key
    raise RepriseError("there is an idempotency key only inside a write that a run has called")


class Tool:
    """`definition` is an item of an agent's `caller_tools`. `call` takes a call's arguments, and
    may be async. With `errors_in_doubt`, a write that fails other than by ToolError may have
    taken place."""

    def __init__(
        self, definition: Object, call: Callable[[Object], object], errors_in_doubt: bool = True
    ) -> None:
        self.name: str = definition["name"]
        self.definition = definition
        self.call = call
        self.errors_in_doubt = errors_in_doubt


class Settings(TypedDict, total=False):
    name: str
    description: str
    effect: Literal["read", "write"]
    identity: list[str]
    identity_scope: Literal["family", "project"]
    idempotent: bool
    idempotency_window_seconds: float


class UntitledSchema(GenerateJsonSchema):
    """A title would only repeat a name to the model."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def arguments_model(function: Callable[..., object], name: str) -> type[pydantic.BaseModel]:
    """Parameters are aliases, since they may have names that a model cannot, such as `json`."""
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the tool {name} must take {parameter.name} as one named argument")
        if parameter.name not in hints:
            raise TypeError(f"the tool {name} needs a type annotation for {parameter.name}")
        hint, alias = hints[parameter.name], pydantic.Field(alias=parameter.name)
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"argument_{number}"] = (Annotated[hint, alias], default)
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)


class FunctionTool(Tool, Generic[P, R]):
    """Can still be called as the function that it was made from."""

    def __init__(self, function: Callable[P, R], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        name = settings.get("name") or function.__name__
        self._function = function
        self._model = arguments_model(function, name)
        schema = self._model.model_json_schema(schema_generator=UntitledSchema)
        del schema["title"]
        described = {"name": name, "description": inspect.getdoc(function), "parameters": schema}
        super().__init__({**described, **settings}, self._call)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def _call(self, arguments: Object) -> object:
        try:
            values = self._model.model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError("; ".join(faults)) from error
        function: Callable[..., object] = self._function
        fields = self._model.model_fields.items()
        return function(**{str(field.alias): getattr(values, name) for name, field in fields})


@overload
def tool(function: Callable[P, R], /, **settings: Unpack[Settings]) -> FunctionTool[P, R]: ...
@overload
def tool(**settings: Unpack[Settings]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[P, R] | None = None, /, **settings: Unpack[Settings]) -> object:
    """Makes a tool of a plain or async function, with its schema from the annotations and its
    description from the docstring. It is a write unless `effect="read"`."""
    if function is None:
        return lambda function: FunctionTool(function, settings)
    return FunctionTool(function, settings)
