"""The bodies of requests. A field that is not here is refused, and a null counts as absent."""

import itertools
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field

from .. import limits
from .refusals import ApiError

T = TypeVar("T")
_FAST = Field(fail_fast=True)
Many = Annotated[list[T], _FAST]

_Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_TEXT.most)]
_Logprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS.most)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Part(BaseModel):
    model_config = ConfigDict(strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if value is not None and name not in known:
                context = {"name": name[:60]}
                raise pydantic_core.PydanticCustomError("unknown", "this server does not support it", context)
        return {name: value for name, value in given.items() if value is not None}


class Body(Part):
    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            value = pydantic_core.from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            if "recursion limit" in str(error):
                raise limits.BODY_DEPTH.error("the body's nesting") from None
            raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
        if not isinstance(value, dict):
            raise ApiError(400, "the body must be a JSON object")
        _check_shape(value)
        try:
            return cls.model_validate(value)
        except pydantic.ValidationError as error:
            raise _refusal(error, value) from None


def _check_shape(value: Any) -> None:
    """Before pydantic, which would hold the interpreter for seconds over a million errors."""
    level, parts = [value], 0
    for _ in range(limits.BODY_DEPTH.most):
        parts += len(level) + sum(len(each) for each in level if isinstance(each, dict))
        limits.BODY_PARTS.check(parts, "the body")
        inside = (part for each in level for part in (each.values() if isinstance(each, dict) else each))
        nested = (each for each in inside if isinstance(each, dict | list))
        level = [*itertools.islice(nested, limits.BODY_PARTS.most)]
    if level:
        raise limits.BODY_DEPTH.error("the body's nesting")


def _refusal(error: pydantic.ValidationError, body: Any) -> ApiError:
    """A union has an error for each of its members. The one that got furthest into the body tells most."""

    def place_of(found: pydantic_core.ErrorDetails) -> list[str | int]:
        place, value = list[str | int](), body
        for key in found["loc"]:
            if key in (value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)):
                place, value = [*place, key], value[key]
        if found["type"] == "unknown":
            return [*place, found["ctx"]["name"]]
        return [*place, found["loc"][-1]] if found["type"] == "missing" else place

    found = max(error.errors(), key=lambda each: (len(place_of(each)), not each["type"].endswith("_type")))
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in place_of(found))[1:]
    return ApiError(400, f"{param}: {found['msg'].removeprefix('Value error, ')}", param=param)


class StreamOptions(Part):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Body):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES.most)] = 1
    max_tokens: pydantic.PositiveInt | None = None
    min_tokens: pydantic.NonNegativeInt = 0
    ignore_eos: bool = False
    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.STOPS.most)] = []
    stop_token_ids: Many[int] = []
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[_TokenKey, _Bias], _FAST] = {}
    # These ask for nothing.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class CompletionBody(Generating):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    logprobs: _Logprobs | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class Text(Part):
    type: Literal["text"]
    text: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "text") != "text":
            raise ValueError("this server takes only text, and fetches no URL")
        return given


class Called(Part):
    name: str
    arguments: str = "{}"
    parsed_arguments: Any = None  # the openai client adds this, and `index`, to a call that it has received


class Call(Part):
    type: Literal["function"] = "function"
    id: str | None = None
    index: int | None = None
    function: Called


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Text] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[Call] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None  # the openai client's own reading of the content


class Function(Part):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @pydantic.field_validator("parameters")
    @classmethod
    def _is_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.get("type", "object") != "object":
            raise ValueError('its type must be "object"')
        return schema


class Tool(Part):
    type: Literal["function"]
    function: Function


class Named(Part):
    name: str


class NamedTool(Part):
    type: Literal["function"]
    function: Named


class JsonSchema(Part):
    name: str | None = None
    description: str | None = None
    schema_: Annotated[dict[str, Any], Field(alias="schema")]
    strict: bool = True  # it is always followed


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatBody(Generating):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=limits.MESSAGES.most)]
    max_completion_tokens: pydantic.PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: _Logprobs = 0
    tools: Annotated[Many[Tool], Field(max_length=limits.TOOLS.most)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: str | None = None
    chat_template_kwargs: Annotated[dict[str, bool | int | float | str], _FAST] = {}
    store: Literal[False] = False
    metadata: Annotated[dict[str, Any], Field(max_length=0)] = {}
    service_tier: Literal["auto", "default"] = "auto"
    modalities: Many[Literal["text"]] = []


class ScoreBody(Body):
    query: str | Many[int]
    items: str | Many[str] | Many[Many[int]]
    label_token_ids: Many[int] | Many[Many[int]]
    apply_softmax: bool = False
    temperature: pydantic.PositiveFloat = 1
    item_first: Literal[False] = False
    return_token_logprobs: Literal[False] = False
