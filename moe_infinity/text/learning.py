"""Settle a checkpoint's format: by its `response_template`, its chat template, or else a table."""

import json
import logging
from collections.abc import Container
from dataclasses import replace
from typing import Any

from moe_infinity.text.parsing.declared import DeclaredSplitter
from moe_infinity.text.parsing.reply import Reply, read_whole
from moe_infinity.text.parsing.splitter import FormatSplitter
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.syntax import known
from moe_infinity.text.syntax.derive import Derivation
from moe_infinity.text.syntax.formats import Format
from moe_infinity.text.syntax.probe import CONTENT, KEYS, NAMES, NUMBER, TEXT, THOUGHT, Probe
from moe_infinity.text.syntax.writing import ToolCall, write_calls
from moe_infinity.text.turns import REASONING_KEYS

log = logging.getLogger(__name__)

_CALL = ToolCall(NAMES[0], dict(zip(KEYS, (TEXT, NUMBER), strict=True)))
_TYPES = dict(zip(KEYS, ({"type": "string"}, {"type": "integer"}), strict=True))
_TOOLS = Tools({_CALL.name: {"type": "object", "properties": _TYPES}})


def learn_format(probe: Probe, source: str, tokens: Container[str], declared: Any) -> Format:
    """`tokens` are the vocabulary's added ones."""
    format = known.HARMONY if known.HARMONY_MARK in source else _derived(probe, source, tokens)
    return _under(declared, format) if declared else format


def _derived(probe: Probe, source: str, tokens: Container[str]) -> Format:
    thinks = known.THINK.opens in source or known.THINK.closes in source
    found = Derivation(probe, known.THINK if thinks else None)
    taught = Format(known.TAUGHT, found.reasoning, found.content, knows_calls=False)
    listed = (syntax for mark, syntax in known.UNSHOWN.items() if mark in source or mark in tokens)
    if syntax := known.KIMI if known.KIMI_MARK in source else found.calls or next(listed, None):
        format = replace(taught, calls=syntax, knows_calls=True)
        text = write_calls(syntax, [_CALL])
        if read_whole(FormatSplitter(format, _TOOLS, False), text).tool_calls == [_CALL]:
            return format
    if found.shows_calls:
        log.warning("The chat template's syntax of tool calls cannot be derived")
    return taught


def _under(declared: Any, format: Format) -> Format:
    """Where the `response_template` reads what we would write as we do, our parser stands in for
    it, since that streams arguments and has grammars."""
    template = json.dumps(declared)
    try:
        DeclaredSplitter(template, _TOOLS, "")
    except (ValueError, TypeError) as error:
        log.warning("The checkpoint's response_template is passed over: %.200s", error)
        return format

    def read(text: str) -> Reply:
        return read_whole(DeclaredSplitter(template, _TOOLS, ""), text)

    fields, syntax, text = declared["fields"], format.reasoning, format.content.opens + CONTENT
    thinks = not fields.keys().isdisjoint(REASONING_KEYS)
    thought = f"{syntax.opens}\n{THOUGHT}{syntax.closes}" if syntax and thinks else ""
    reads_text = read(thought + text) == Reply(CONTENT, THOUGHT * thinks)
    calls = write_calls(format.calls, [_CALL]) + (format.calls.ends_turn or "")
    reads_calls = "tool_calls" not in fields or read(calls).tool_calls == [_CALL]
    if reads_text and reads_calls:
        return format
    return replace(format, declared=template, is_enforceable=reads_calls)
