"""A conversation, as every API of ours hands it over. The names are OpenAI's and vLLM's."""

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


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"content of type {kind!r:.40} is not supported, only text")
    return "\n".join(part[part["type"]] for part in content)


def _object(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    try:
        value = json.loads(arguments or "{}")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    check_depth(value, "it")
    return value


class _Part(BaseModel):
    """A null is the same as leaving a key out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        is_object = isinstance(values, Mapping)
        return {k: v for k, v in values.items() if v is not None} if is_object else values


class Function(_Part):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_object)] = {}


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

    @classmethod
    def parse(cls, value: Any) -> Self:
        """From a list of messages, or from an object that has them."""
        check_depth(value, "the conversation")
        try:
            return cls.model_validate(value if isinstance(value, Mapping) else {"messages": value})
        except ValidationError as error:
            problem = error.errors(include_url=False)[0]
            where, reason = ".".join(map(str, problem["loc"])), problem["msg"]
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
