"""How each family spells reasoning and tool calls. The parser and the grammars both read this."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class ReasoningSyntax:
    mark: str  # the chat template holds it
    opens: str
    closes: str
    then: str = ""  # comes before the answer
    between_turns: str = ""  # comes before the answer or the calls, if there was reasoning
    pattern: str | None = None  # for `opens`, if it is not only found at the answer's start
    noise: str | None = None  # a pattern of markup that means nothing to a client
    as_part: bool = False  # the template wants it as a part of the content


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is `opens`, each `call` with `between` them, and `closes`. When reading, the
    amount of white space between the parts does not matter."""

    marks: tuple[str, ...]  # the chat template holds them all
    opens: str
    call: str  # with $name and $arguments, and perhaps $id or $index
    closes: str = ""  # if empty, the run goes on to the answer's end
    between: str = ""
    one_per_run: bool = False  # then `between` comes between runs
    is_json: bool = False  # a run is a call as a JSON object, or a list of them
    around: tuple[str, str] = "", ""  # inside `opens` and `closes`
    # Where the arguments are not one JSON object: each one's $key and $value.
    text_argument: str | None = None
    json_argument: str | None = None  # the same, if that is not given
    between_arguments: str = ""
    quote: str | None = None  # then they are JSON, but with bare keys and these around strings
    also_opens: str | None = None  # what some of the family's models write in its place
    opens_pattern: str | None = None  # for reading, where models vary
    head_pattern: str | None = None  # likewise, for what comes before $arguments
    opener_parts: tuple[str, ...] = ()  # every match of `opens_pattern` has one
    call_id: str | None = None  # how the template wants the history's ids
    parallel: bool = True  # the template shows more than one call of a turn
    ends_turn: str | None = None  # a token after which the model waits for the results

    @property
    def openers(self) -> list[str]:
        return [self.opens, *filter(None, [self.also_opens])]

    @property
    def separator(self) -> str:
        """All that lies between two calls."""
        return self.closes + self.between + self.opens if self.one_per_run else self.between

    @property
    def closes_text(self) -> str:
        """What follows the value of a `text_argument`."""
        return (self.text_argument or "").partition("$value")[2]

    @property
    def needs_closing(self) -> bool:
        """Without `closes`, a call that was cut off between its arguments would look whole."""
        return bool(self.text_argument) and self.call.endswith("$arguments")


_THINK = ReasoningSyntax("</think>", "<think>", "</think>")
REASONING = (
    ReasoningSyntax(
        "<|channel|>",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        then="<|channel|>final<|message|>",
        between_turns="<|start|>assistant",
        pattern=r"<\|channel\|>analysis<\|message\|>",
        noise=r"<\|start\|>assistant|<\|end\|>"
        r"|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>",
    ),
    ReasoningSyntax("<|channel>", "<|channel>thought", "<channel|>"),
    ReasoningSyntax("[THINK]", "[THINK]", "[/THINK]", as_part=True),
    _THINK,
    replace(_THINK, mark="<think>"),
)

_OBJECT = '{"name": "$name", "arguments": $arguments}'
_TAGGED = CallSyntax(
    ("<tool_call>",),
    "<tool_call>",
    f"\n{_OBJECT}\n",
    "</tool_call>",
    between="\n",
    one_per_run=True,
    is_json=True,
)
_LISTED = CallSyntax((), "", _OBJECT, between=", ", is_json=True, around=("[", "]"))
_GLM = replace(
    _TAGGED,
    marks=("<arg_key>",),
    call="$name$arguments",
    between="",
    is_json=False,
    text_argument="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    ends_turn="<|observation|>",
)
_MISTRAL = CallSyntax(
    ("[TOOL_CALLS]", "[ARGS]"),
    "[TOOL_CALLS]",
    "$name[ARGS]$arguments",
    between="[TOOL_CALLS]",
    call_id="{index:09}",
)


def _deepseek(markup: str) -> str:
    """Its tokens have full-width bars, and low blocks for spaces."""
    return markup.replace("|", "\uff5c").replace("_", "\u2581")


_DEEPSEEK = CallSyntax(
    (_deepseek("<|tool_calls_begin|>"),),
    _deepseek("<|tool_calls_begin|>"),
    _deepseek("<|tool_call_begin|>$name<|tool_sep|>$arguments<|tool_call_end|>"),
    _deepseek("<|tool_calls_end|>"),
)
_DSML = _deepseek("|DSML|")


def _dsml(run: str) -> CallSyntax:
    argument = f'<{_DSML}parameter name="$key" string="true">$value</{_DSML}parameter>\n'
    return CallSyntax(
        (_DSML, run),
        f"<{_DSML}{run}>",
        f'\n<{_DSML}invoke name="$name">\n$arguments</{_DSML}invoke>',
        f"</{_DSML}{run}>",
        around=("", "\n"),
        text_argument=argument,
        json_argument=argument.replace('"true"', '"false"'),
    )


# A template has the first of these whose marks it holds.
CALLS = {
    "gpt-oss": CallSyntax(
        ("<|channel|>",),
        "<|channel|>commentary to=functions.",
        "$name <|constrain|>json<|message|>$arguments",
        opens_pattern=r"(?:<\|channel\|>\w+|(?<=\A|<\|start\|>assistant)) to=functions\.",
        head_pattern=r"(?P<name>[\w.-]+)(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*"
        r"<\|message\|>",
        opener_parts=("<|channel|>", "<|start|>"),
        parallel=False,
        ends_turn="<|call|>",
    ),
    "DeepSeek-V3.2": _dsml("function_calls"),
    "DeepSeek-V4": _dsml("tool_calls"),
    "DeepSeek-V3 and R1": replace(
        _DEEPSEEK,
        marks=(*_DEEPSEEK.marks, "```json"),
        call=_deepseek(
            "<|tool_call_begin|>function<|tool_sep|>$name\n"
            "```json\n$arguments\n```<|tool_call_end|>"
        ),
        between="\n",
    ),
    "DeepSeek-V3.1": _DEEPSEEK,
    "GLM-4.5": replace(
        _GLM,
        marks=("</arg_key>\n<arg_value>",),
        call="$name\n$arguments",
        between="\n",
        text_argument="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    ),
    "GLM-4.7": _GLM,
    "Kimi-K2": CallSyntax(
        ("<|tool_calls_section_begin|>",),
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$index"
        "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
    ),
    "MiniMax-M2": CallSyntax(
        ("<minimax:tool_call>",),
        "<minimax:tool_call>",
        '\n<invoke name="$name">\n$arguments</invoke>',
        "</minimax:tool_call>",
        around=("", "\n"),
        text_argument='<parameter name="$key">$value</parameter>\n',
    ),
    "Mistral Small 3.2": replace(
        _MISTRAL,
        marks=("[CALL_ID]",),
        call="$name[CALL_ID]$id[ARGS]$arguments",
        head_pattern=r"(?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    ),
    "Mistral 3": _MISTRAL,
    "Mistral Nemo": replace(
        _LISTED, marks=("[TOOL_CALLS]",), opens="[TOOL_CALLS]", call_id=_MISTRAL.call_id
    ),
    "Gemma 4": CallSyntax(
        ("<|tool_call>",),
        "<|tool_call>",
        "call:$name{$arguments}",
        "<tool_call|>",
        one_per_run=True,
        text_argument='$key:<|"|>$value<|"|>',
        json_argument="$key:$value",
        between_arguments=",",
        quote='<|"|>',
        ends_turn="<|tool_response>",
    ),
    "Granite 3": replace(
        _LISTED, marks=("<|tool_call|>",), opens="<|tool_call|>", also_opens="<tool_call>"
    ),
    "Qwen XML": replace(
        _TAGGED,
        marks=("<tool_call>", "<function="),
        call="\n<function=$name>\n$arguments</function>\n",
        is_json=False,
        text_argument="<parameter=$key>\n$value\n</parameter>\n",
    ),
    "Qwen JSON": _TAGGED,
}


@dataclass(frozen=True)
class Format:
    reasoning: ReasoningSyntax | None
    calls: CallSyntax
    knows_calls: bool  # if not, the prompt has to teach them

    @classmethod
    def of(cls, template: str) -> Self:
        reasoning = next((each for each in REASONING if each.mark in template), None)
        fitting = (x for x in CALLS.values() if all(mark in template for mark in x.marks))
        calls = next(fitting, None)
        return cls(reasoning, calls or _TAGGED, calls is not None)

    def markup(self, with_calls: bool = True) -> str:
        """All that the parser has to see."""
        syntaxes = filter(None, (self.reasoning, with_calls and self.calls))
        return "\0".join(x for each in syntaxes for x in vars(each).values() if isinstance(x, str))
