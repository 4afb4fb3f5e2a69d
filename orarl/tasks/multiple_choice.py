"""Multiple choice on text. A label is a letter, an option's text, or an option's number."""

from orarl.tasks.choices import chosen_letter, options_of
from orarl.tasks.video.video_qa import USUAL_LAST_LETTER, VideoQA
from orarl.types import Record


class MultipleChoice(VideoQA):
    """Rewards as `video_qa` does. Its benchmark reads a free response for the letter that it settles on."""

    name = "multiple_choice"
    aliases = ()
    label_in = ("answerkey", "answer_key", "label", "answer_index", "gold")
    label_kinds = ("letter", "index", "option_text")

    def instruct(self, record: Record) -> str:
        options = options_of(record.fields)
        if options and options[0].letter.isdigit():
            return f"{self.instruction} The first option is A."
        return self.instruction

    def parse(self, response: str) -> str | None:
        return chosen_letter(response, USUAL_LAST_LETTER) or chosen_letter(response, "Z")

    def benchmark_letter(self, response: str, last_letter: str) -> str | None:
        return chosen_letter(response, last_letter)
