"""The rules for arguments that stand between tags, as in XML.

Text there may hold any tag, so the grammar takes a value to be over only when a closing tag is followed by the next
argument or by the call's end. Once a value holds an opening tag, nothing more is enforced, and the reader decides.
"""

from edgespec.chat.grammar.lark import ANY, BLANK, GAP, TEXT, Rules, lexeme
from edgespec.chat.grammar.values import KeySet, ValueGrammar, limited_text
from edgespec.chat.tools.formats import CallFormat
from edgespec.chat.tools.layout import Layout, literal, one_of
from edgespec.chat.tools.schemas import Members, Schema, branches

_NOT_A_LETTER = "[^A-Za-z0-9_]"


class TaggedGrammar:
    """For one tool. `call` is the rule for a call from its name on, and `rest` for what follows the closing mark."""

    def __init__(self, rules: Rules, values: ValueGrammar, format: CallFormat, *, call: str, rest: str) -> None:
        self._rules, self._values, self._call, self._rest = rules, values, call, rest
        self._loose, self._layout = Layout(format), Layout(format, GAP)
        self._key, self._between = rules.new_name(), rules.new_name()
        self._texts: dict[str | None, str] = {}

    def rule(self, members: Members) -> str:
        """From the start of the arguments to the end of the reply."""
        layout, keys = self._layout, KeySet(members)
        options = []
        for key, schema in members.named.items():
            start = lexeme(literal(key) + layout.after_key)
            options += [f"{start} {lead} {keys.after(key, rule)}" for lead, rule in self._value(schema, keys)]
        if members.others is not None:
            start = lexeme(layout.any_key + layout.after_key)
            start = self._rules.terminal(f"{start} & ~{lexeme(one_of(members.named) + layout.after_key)}")
            options += [f"{start} {lead} {rule}::_" for lead, rule in self._value(members.others, keys)]

        ways_on = [f"{lexeme(GAP + start)} {rule} %if {keys.is_complete}" for start, rule in self._endings(layout)]
        ways_on.append(f"{lexeme(GAP + layout.tail + GAP)}? %if {keys.is_complete}")  # the reply ends, with no closing
        if options:
            self._rules.define(f"{self._key}::_", *options)
            ways_on.append(f"{lexeme(GAP + layout.before_key)} {self._key}::_ %if {keys.has_room}")
        self._rules.define(f"{self._between}::_", *ways_on)
        return f"{self._between}::0x0"

    def _value(self, schema: Schema, keys: KeySet) -> list[tuple[str, str]]:
        """The ways to write a value: what comes first, and the rule that takes the keys on from there."""
        options = branches(schema)
        texts = [limited_text(option) for option in options if option.get("type", "string") == "string"]
        others = [option for option in options if option.get("type", "string") != "string"]
        if None in texts:  # which covers any other value too
            return [("", self._text(None, keys))]
        if texts:  # one lexeme must cover them all, since the lexer cannot go back
            return [("", self._text(" | ".join([*(f"({text})" for text in texts), *map(_spelled, others)]), keys))]
        closing = lexeme(GAP + self._layout.after_value)
        return [(f"{BLANK}? {self._values.value(schema)} {closing}", self._between)]

    def _text(self, limited: str | None, keys: KeySet) -> str:
        """The rule for a value that is text, and for all that follows it. `limited` is its terminal, if it has one."""
        if limited in self._texts:
            return self._texts[limited]
        rules, loose = self._rules, self._loose
        name = self._texts[limited] = rules.new_name()
        if limited:
            margin = lexeme(r"\n?") if loose.margin else ""
            opening, closing = loose.format.verbatim or ("", "")
            wrapped = f" | {lexeme(literal(opening))} ({limited}) {lexeme(literal(closing))}" if opening else ""
            text = f"{margin} ({limited}{wrapped}) {margin}"
        else:
            text = lexeme(ANY)

        def closed_by(pattern: str) -> str:
            return f"{text} {lexeme(loose.after_value + (GAP if limited else loose.gap) + pattern)}"

        layout = self._layout if limited else loose
        options = [f"{rules.shortest(closed_by(layout.before_key))} {self._key}::_ %if {keys.has_room}"]
        options += [
            f"{rules.shortest(closed_by(start))} {rule} %if {keys.is_complete}" for start, rule in self._endings(layout)
        ]
        options.append(f"{rules.terminal(closed_by(f'(?:{layout.tail}{GAP})?'))} %if {keys.is_complete}")
        # Only the last token shows that a call ends too soon, and to forbid that one would put the others in the text.
        ended = rules.shortest(closed_by(layout.tail + layout.gap + layout.closing))
        options.append(f"{ended} {lexeme(GAP + self._layout.before_key)} {self._key}::_ %if not({keys.is_complete})")
        if not limited:
            unclosed = f"({text} & ~{lexeme(ANY + loose.after_value + loose.gap)})"
            opening_tag = lexeme(loose.argument_tag + _NOT_A_LETTER)
            options.append(f"{rules.shortest(f'{unclosed} {opening_tag}')} {TEXT}")
            # With its closing tag left out, a last value runs to the end of the call.
            options.append(f"{rules.terminal(f'{text} {lexeme(loose.closing + GAP)}')} %if {keys.is_complete}")
        rules.define(f"{name}::_", *options)
        return name

    def _endings(self, layout: Layout) -> list[tuple[str, str]]:
        """The patterns that end the arguments, each with the rule for what follows it."""
        tail = layout.tail + layout.gap if layout.tail else ""
        endings = [
            (f"(?:{tail})?{layout.closing}", self._rest),
            (tail + layout.opening + layout.before_name, self._call),
        ]
        return [*endings, (tail + layout.next_call, self._call)] if layout.next_call else endings


def _spelled(schema: Schema) -> str:
    """A value of another type, beside text that has limits, is held only to how it begins."""
    starts = {"null": "null|None", "boolean": "[tT]rue|[fF]alse", "array": rf"\[{ANY}", "object": rf"\{{{ANY}"}
    return lexeme(starts.get(schema["type"], r"-?[0-9][0-9.eE+\-]*"))
