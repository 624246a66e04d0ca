"""The syntaxes that cannot be derived from a template. Each is found by a text that it holds."""

from dataclasses import replace

from moe_infinity.text.syntax.formats import CallSyntax, ContentSyntax, Format, ReasoningSyntax

_OBJECT = '{"name": "$name", "arguments": $arguments}'
TAUGHT = CallSyntax(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n")
THINK = ReasoningSyntax("<think>", "</think>")

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_CHANNEL, _FORM = r"<\|channel\|>\w++", r" ?+(?:<\|constrain\|> ?+)?+\w*+<\|message\|>"
# The models put the recipient after the channel, and their template puts it before.
HARMONY_MARK, HARMONY = (
    "<|channel|>analysis",
    Format(
        CallSyntax(
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            head_pattern=rf"(?:{_CHANNEL} )?to=(?:functions\.)?+(?P<name>[\w.-]++)"
            rf"(?:{_CHANNEL})?+{_FORM}",
            parallel=False,
            ends_turn="<|call|>",
        ),
        ReasoningSyntax("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        ContentSyntax(
            "<|channel|>final<|message|>",
            "<|end|>",
            _NEXT_MESSAGE,
            opens_pattern=rf"<\|channel\|>(?:final|commentary){_FORM}",
        ),
    ),
)

# The name is part of the call's id, which some of Kimi's templates leave to the caller.
KIMI_MARK = "<|tool_calls_section_begin|>"
KIMI = CallSyntax(
    "<|tool_call_begin|>functions.$name:$index"
    "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    opens=KIMI_MARK,
    closes="<|tool_calls_section_end|>",
    call_id="functions.{name}:{index}",
)

_LISTED = CallSyntax(_OBJECT, between=", ", closes="]")
# For templates that show no calls, by a text in the template or a token of the vocabulary.
UNSHOWN = {
    "<|tool_call|>": replace(_LISTED, opens="<|tool_call|>[", also_opens="<tool_call>["),  # Granite
    **dict.fromkeys(  # LFM2
        ("<|tool_list_start|>", "<|tool_call_start|>"),
        CallSyntax(
            "$name($arguments)",
            opens="<|tool_call_start|>[",
            between=", ",
            closes="]<|tool_call_end|>",
            text_argument='$key="$value"',
            json_argument="$key=$value",
            between_arguments=", ",
            quote='"',
        ),
    ),
}
