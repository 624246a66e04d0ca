"""A conversation, as every API of ours hands it over. The names are OpenAI's and vLLM's."""

import contextlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from moe_infinity.errors import RequestError
from moe_infinity.text.schemas import check_depth

MOST_MESSAGES = 10_000
MOST_TOOLS = 1024
INVALID_JSON = "INVALID_JSON"  # the key under which arguments are kept that are no JSON object
_TEXTS = "text", "refusal"


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in _TEXTS:
            return f"[Content of type {kind:.40} was left out: this model reads only text.]"
    raise ValueError(f"a part of the content must have a type, and text its text: {part!r:.80}")


def arguments_of(given: Any) -> dict[str, Any]:
    """A call's, as an object, however it was written. An agent sends a model's mistakes back."""
    if isinstance(given, dict):
        return given
    text = given if isinstance(given, str) else json.dumps(given)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text or "{}"), dict):
            check_depth(value, "it")
            return value
    return {INVALID_JSON: text}


class _Part(BaseModel):
    """A null is the same as leaving a key out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        is_object = isinstance(values, Mapping)
        return {k: v for k, v in values.items() if v is not None} if is_object else values


class Function(_Part):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(arguments_of)] = {}


class Call(_Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(_Part):
    model_config = ConfigDict(extra="allow")  # a template may know more

    role: str
    content: Annotated[str, BeforeValidator(_text)] = ""
    reasoning: str = ""
    reasoning_content: str = ""  # the same, by DeepSeek's name
    thinking: str = ""  # and by gpt-oss's
    refusal: str = ""  # what OpenAI's models say in the place of content
    tool_calls: list[Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    last_part: str = Field("", exclude=True)  # of its content

    @model_validator(mode="before")
    @classmethod
    def _noting_the_last_part(cls, values: Any) -> Any:
        match values:
            case {"content": [*_, {"text": str(text)}] | str(text)}:
                return {**values, "last_part": text}
        return values

    @model_validator(mode="after")
    def _has_only_text(self) -> Self:
        for name in ("function_call", "audio", "images"):
            if (self.model_extra or {}).get(name):
                raise ValueError(f"{name} is not supported, only text and tool_calls")
        return self


class Definition(_Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)
    defer_loading: bool = Field(False, exclude=True)  # a message describes it, once it is needed


class Tool(_Part):
    type: Literal["function"] = "function"
    function: Definition


class Conversation(_Part):
    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    documents: list[dict[str, str]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # not if the final message is continued

    @model_validator(mode="before")
    @classmethod
    def _asks_about_text(cls, values: Any) -> Any:
        """Elsewhere other content is left out, or an agent could never get past it."""
        match values:
            case {"tools": [_, *_]}:
                pass
            case {"messages": [*_, {"role": "user", "content": [*parts]}]}:
                for kind in (part.get("type") for part in parts if isinstance(part, dict)):
                    if kind not in _TEXTS:
                        raise ValueError(
                            f"content of type {kind!r:.40} is not supported, only text"
                        )
        return values

    @classmethod
    def parse(cls, value: Any) -> Self:
        """From a list of messages, or from an object that has them."""
        check_depth(value, "the conversation")
        try:
            return cls.model_validate(value if isinstance(value, Mapping) else {"messages": value})
        except ValidationError as error:
            problem = error.errors(include_url=False)[0]
            where, reason = ".".join(map(str, problem["loc"])) or "messages", problem["msg"]
            raise RequestError(f"{where:.200}: {reason.removeprefix('Value error, ')}") from None

    def choice(self) -> tuple[list[Definition], bool]:
        """The tools that may be called, and whether one must be."""
        tools = {tool.function.name: tool.function for tool in self.tools}
        match self.tool_choice:
            case "none":
                return [], False
            case "auto" | "required" as mode:
                names = list(tools)
            case {"type": "function", "function": {"name": str(name)}}:
                names, mode = [name], "required"
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                names = [str(_name_of(each)) for each in allowed]
            case other:
                raise RequestError(f"tool_choice {other!r:.80} is not supported")
        if unknown := [name for name in names if name not in tools]:
            raise RequestError(f"tool_choice names {unknown[0]!r:.80}, which is not in tools")
        if mode == "required" and not names:
            raise RequestError("tool_choice is 'required', but there are no tools")
        return [tools[name] for name in names], mode == "required"

    @property
    def most_calls(self) -> int:
        named = isinstance(self.tool_choice, dict) and "function" in self.tool_choice
        return MOST_TOOLS if self.parallel_tool_calls and not named else 1


def _name_of(tool: Any) -> Any:
    match tool:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return tool
