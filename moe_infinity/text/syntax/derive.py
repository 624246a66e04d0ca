"""Derive a family's markup from the differences between answers that its template renders."""

from dataclasses import replace

import regex

from moe_infinity.text.syntax.derive_arguments import Arguments, normalised, repeated
from moe_infinity.text.syntax.formats import CallSyntax, ContentSyntax, ReasoningSyntax
from moe_infinity.text.syntax.markup import TAG, atoms, common_end, common_start, tags
from moe_infinity.text.syntax.probe import CONTENT, KEYS, NAMES, TEXT, THOUGHT, Probe, thinking
from moe_infinity.text.syntax.writing import ToolCall

_CALL, _OTHER_CALL = (ToolCall(name, {KEYS[0]: TEXT}) for name in NAMES)


def _before(text: str, mark: str) -> str:
    return text.partition(mark)[0]


def _after(text: str, mark: str) -> str:
    """Or all of it, if it lacks the mark."""
    return text.rpartition(mark)[2] if mark else text


def _from_last_tag(text: str) -> str:
    return text[text.rindex(found[-1]) :] if (found := tags(text)) else ""


def _trimmed(markup: str) -> str:
    """A space before it stays, as part of its first token; and so does a plain word's line end."""
    markup = markup.lstrip("\n") if markup.strip() else ""
    return markup.rstrip() if tags(markup) else markup.rstrip(" ")


class Derivation:
    """What the template does not show is None."""

    def __init__(self, probe: Probe, usual_reasoning: ReasoningSyntax | None) -> None:
        """`usual_reasoning` is for a template that drops the reasoning of every past answer."""
        self._probe, self._prompt = probe, probe.prompt()
        self._plain, self._past = probe.answer(content=CONTENT), probe.past_answer()
        self._call = probe.answer(_CALL)
        others = probe.prompt(**thinking(False)), self._plain, self._past, self._call
        # From the question to where every answer begins.
        self._header = common_start(self._prompt, *(x for x in others if x[:1] == self._prompt[:1]))
        self._next_message = ""  # if reasoning is a message of its own, what ends that
        self.reasoning = self._reasoning(usual_reasoning) or usual_reasoning
        self.calls, boundary = self._calls() if self._call else (None, None)
        self.content = self._content(self._next_message if boundary is None else boundary)
        if self.calls:
            self.calls = replace(self.calls, ends_turn=self._ends_turn(self.calls))

    @property
    def shows_calls(self) -> bool:
        return bool(self._call)

    def _reasoning(self, usual: ReasoningSyntax | None) -> ReasoningSyntax | None:
        answer = self._probe.answer(thought=THOUGHT, content=CONTENT)
        calling = self._probe.answer(_CALL, thought=THOUGHT)
        as_part = "" if answer or calling else self._probe.thought_as_part()
        if not (text := (answer := answer or as_part) or calling):
            return None
        if not text.startswith(self._header):  # which holds an empty thought
            self._header = self._prompt = common_start(self._header, text)
        opens = (
            _before(text, THOUGHT).removeprefix(self._header).strip()
            or self._prompt.removeprefix(self._header).strip()
            or _from_last_tag(self._header).strip()
        )
        to_content = _before(_after(answer, THOUGHT), CONTENT)
        to_call = _before(_after(calling, THOUGHT), _CALL.name)
        header = _from_last_tag(self._header).strip()
        if header and header in to_content and header != opens:
            closes = self._next_message = _before(to_content, header) + header
        elif usual and opens == usual.opens:
            closes = usual.closes
        elif answer:
            closes = common_start(to_content, to_call or to_content)
        else:
            closes = "".join(tags(to_call)[:1])
        syntax = ReasoningSyntax(opens, closes.strip(), bool(as_part))
        return syntax if syntax.opens and syntax.closes else None

    def _without_scaffold(self, text: str) -> str:
        """Without the header, and the empty reasoning that templates put in."""
        text = text.removeprefix(self._header)
        if syntax := self.reasoning:
            text = _after(text, syntax.closes)
            text = _after(text, syntax.opens) if text.strip().startswith(syntax.opens) else text
        return text

    def _content(self, boundary: str) -> ContentSyntax:
        opens = _trimmed(self._without_scaffold(_before(self._plain, CONTENT)))
        if not opens or self._without_scaffold(self._prompt).strip():
            return ContentSyntax(boundary=boundary if self.calls and self.calls.is_bare else "")
        return ContentSyntax(opens, _after(self._plain, CONTENT).strip(), boundary)

    def _calls(self) -> tuple[CallSyntax | None, str | None]:
        """And what comes between content and a run, if the template shows both."""
        if (arguments := Arguments.derive(self._probe)) is None:
            return None, None
        both = self._probe.answer(_CALL, _OTHER_CALL)
        counts = regex.search(
            r"\b0\b.*\b1\b|\b1\b.*\b2\b", both.removeprefix(self._header), regex.S
        )

        def parts(text: str) -> list[str]:
            text = arguments.replaced(normalised(text.removeprefix(self._header)))
            return (regex.sub(r"\b[012]\b", "$index", text) if counts else text).split("$arguments")

        before, *_, after = parts(self._call)
        before, boundary = self._without_scaffold(before), None
        if CONTENT in (said := parts(self._probe.answer(_CALL, content=CONTENT))[0]):
            said = _after(said, CONTENT)
            before = common_end(before, said)
            boundary = said.removesuffix(before).strip()
        if len(two := parts(both)) == 3:
            opens, head, tail, between, closes = repeated(before, two[1], two[2])
            closes = self._without_ending(closes, before + two[1]) if opens.strip() else ""
        else:
            opens, head, between, closes = "", before, "", ""
            tail = self._without_ending(after, before)
        if not opens.strip():
            gap = head.removesuffix(head.lstrip("\n"))
            opens, head, between = "", head.removeprefix(gap), between + gap
        call = f"{head}$arguments{tail}"
        if "$name" not in head:
            return None, None
        syntax = CallSyntax(
            call,
            opens.lstrip("\n"),
            between,
            closes.rstrip(),
            **arguments.forms,
            call_id="{index:09}" if "$id" in call else None,
            parallel=len(two) == 3,
        )
        return syntax, boundary

    def _without_ending(self, text: str, inner: str) -> str:
        """Without what ends any turn. `inner` is markup that comes inside a run."""
        endings = [_after(each, CONTENT) for each in (self._plain, self._past)]
        for tag in TAG.finditer(text):
            if tag[0] not in inner and any(tag[0] in each for each in endings):
                return text[: tag.start()].rstrip()
        text = text.rstrip()
        return text.removesuffix(common_end(text, endings[0].rstrip())).rstrip()

    def _ends_turn(self, syntax: CallSyntax) -> str | None:
        """The tag right after a run, unless it has another use."""
        markups = (
            *vars(syntax).values(),
            self.content.boundary,
            self.reasoning and self.reasoning.closes,
        )
        used = {atom for each in ('"} \n', *markups) for atom in atoms(str(each))}
        after = atoms(normalised(_after(self._probe.answered_call(_CALL), TEXT)))
        first = next((atom for atom in after if atom not in used), "")
        return first if TAG.fullmatch(first) else None
