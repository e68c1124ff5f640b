"""A sequence in the draft model's own tokens, kept up as the reply grows."""

import re

from edgespec.drafters.protocol import Context
from edgespec.drafters.translated.templates import Templates
from edgespec.drafters.translated.vocabulary import REPLACEMENT, VocabularyMap

_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)
_LONGEST_WORD = 24  # characters. Text with no spaces is cut anywhere, so that a round's work stays bounded


class Transcript:
    """Only the last word is tokenized again when text is added, since tokens do not reach across a word's start."""

    def __init__(self, vocabularies: VocabularyMap, templates: Templates, context: Context) -> None:
        self._vocabularies, self.prompt = vocabularies, context.prompt
        self.followed = len(context.prompt)  # how many of the target's tokens it holds the text of
        text_rows = [token for token in context.prompt.content if token >= 0]  # pictures are left out
        self.tokens, self._word = templates.translate(vocabularies.target.decode(text_rows))
        self.stable = len(self.tokens)  # how many tokens no later text can change

    def follow(self, context: Context) -> bool:
        """Add the reply's new tokens, unless they end inside a character. Returns whether it did."""
        own, target = self._vocabularies.own, self._vocabularies.target
        added = target.decode(context.tokens[self.followed :])
        if added.endswith(REPLACEMENT):
            return False
        text = self._word + target.without_controls(added)
        found = _UP_TO_LAST_WORD.match(text)
        cut = found.end() if found else 0
        if len(text) - cut > 2 * _LONGEST_WORD:
            cut = len(text) - _LONGEST_WORD
        self.tokens[self.stable :] = own.encode(text[:cut]) if cut else []
        self.stable, self._word, self.followed = len(self.tokens), text[cut:], len(context.tokens)
        self.tokens += own.encode(self._word)
        return True
