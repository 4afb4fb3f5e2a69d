"""Multiple choice on text. A label is a letter, an option's text, or an option's number from 0."""

import re
from string import ascii_uppercase

from orarl.errors import brief
from orarl.tasks.choices import letters_in, options_of
from orarl.tasks.video_qa import VideoQA
from orarl.types import Record


def _number(record: Record) -> int | None:
    """The label as a place among the options, unless that is how the options are named."""
    digits = re.fullmatch(r"(\d{1,9})(\.0)?", str(record.answer).strip())
    named = digits and any(option.letter == digits[1] for option in options_of(record.fields))
    return int(digits[1]) if digits and not named else None


class MultipleChoice(VideoQA):
    name = "multiple_choice"
    aliases = ()
    label_in = ("answerkey", "answer_key", "label", "answer_index", "gold")

    def truth(self, record: Record) -> str:
        options, label = options_of(record.fields), str(record.answer).strip()
        if (number := _number(record)) is None:
            letters = [option.letter for option in options]
            return (
                ascii_uppercase[letters.index(label)]
                if label.isdigit() and label in letters[:26]
                else super().truth(record)
            )
        same = [place for place, option in enumerate(options) if option.text.strip() == label]
        if same and isinstance(record.answer, str) and number < len(options) and same != [number]:
            raise ValueError(f"the answer {label} may be an option's text or its number. Write its letter")
        if (place := same[0] if same and number >= len(options) else number) >= min(len(options), 26):
            raise ValueError(f"the answer {brief(record.answer)} is none of its {len(options)} options")
        return ascii_uppercase[place]

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        options = options_of(record.fields)
        if options and _number(record) == len(options) and all(o.text.strip() != str(len(options)) for o in options):
            return f"the answer is {len(options)}, but options count from 0. Take 1 off each label, or write letters"
        return None

    def instruct(self, record: Record) -> str:
        numbered = any(option.letter.isdigit() for option in options_of(record.fields)[:1])
        return self.instruction + " The first option is A." * numbered

    def parse(self, response: str) -> str | None:
        return next(iter(letters_in(response, "H") or letters_in(response, "Z")), None)
