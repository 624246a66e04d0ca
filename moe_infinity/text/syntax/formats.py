"""How a family spells an answer. The parser and the grammars both read this."""

from dataclasses import dataclass

import regex

from moe_infinity.text.syntax.markup import TAG, before_fields


@dataclass(frozen=True)
class ReasoningSyntax:
    opens: str
    closes: str
    as_part: bool = False  # the template wants it as a part of the content


@dataclass(frozen=True)
class ContentSyntax:
    """Most families have none. Some write thought, content and calls as messages of their own."""

    opens: str = ""
    closes: str = ""  # all that follows the content, through the end of the turn
    boundary: str = ""  # between the content and the next message
    opens_pattern: str | None = None  # for reading, where models vary


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is `opens`, each `call` with `between` them, and `closes`."""

    call: str  # with $name and $arguments, and perhaps $id or $index
    opens: str = ""
    between: str = ""
    closes: str = ""
    # Where the arguments are not one JSON object: each one's $key and $value, and perhaps $type.
    text_argument: str | None = None
    json_argument: str | None = None  # the same, if that is not given
    guarded_argument: str | None = None  # for text that holds markup
    between_arguments: str = ""
    quote: str | None = None  # then they are JSON, but with bare keys and these around strings
    item: str | None = None  # then lists and objects nest as arguments do, and items have this key
    also_opens: str | None = None  # what some of the family's models write in the place of `opens`
    head_pattern: str | None = None  # for reading `head`, where models vary
    call_id: str | None = None  # how the template wants the history's ids
    parallel: bool = True  # the template shows more than one call of a turn
    ends_turn: str | None = None  # a token after which the model waits for the results

    @property
    def head(self) -> str:
        return self.call.partition("$arguments")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @property
    def envelope(self) -> tuple[str, str] | None:
        """If a call is a JSON object of its name and its arguments: what is before and after it."""
        found = regex.fullmatch(r'([^{$]*)\{\s*"\w+".*"\$name".*\}([^}]*)', self.call, regex.S)
        return (found[1], found[2]) if found else None

    @property
    def lead(self) -> str:
        """What every run begins with."""
        return self.opens + (self.envelope[0] if self.envelope else before_fields(self.call))

    @property
    def is_bare(self) -> bool:
        """Its lead could be plain text, so a run is looked for only where a message begins."""
        return not (TAG.search(self.lead) or regex.search(r"<\w|\w{5}", self.lead))

    @property
    def is_python(self) -> bool:
        return self.quote in ("'", '"')

    @property
    def closes_text(self) -> str:
        """What follows the value of a `text_argument`."""
        return (self.text_argument or "").partition("$value")[2]


@dataclass(frozen=True)
class Format:
    calls: CallSyntax
    reasoning: ReasoningSyntax | None = None
    content: ContentSyntax = ContentSyntax()
    knows_calls: bool = True  # if not, the template has no place for calls or their results
    # The checkpoint's own `response_template` as JSON, if that reads an answer otherwise.
    declared: str | None = None
    is_enforceable: bool = True  # if not, that would not read the calls that `calls` describes

    def markup(self, with_calls: bool = True) -> str:
        """All that the parser has to see."""
        syntaxes = filter(None, (self.reasoning, with_calls and self.calls))
        texts = [x for each in syntaxes for x in vars(each).values() if x != self.calls.ends_turn]
        texts += self.content.opens, self.content.boundary, (self.declared or "").replace("\\", "")
        return "\0".join(text for text in texts if isinstance(text, str))
