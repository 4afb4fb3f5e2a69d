"""Multiple choice on text. A label is a letter, an option's text, or an option's number."""

from orarl.tasks.choices import chosen_letter, options_of
from orarl.tasks.video.video_qa import VideoQA
from orarl.types import Record


class MultipleChoice(VideoQA):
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
        return chosen_letter(response, "H") or chosen_letter(response, "Z")

    def benchmark_letter(self, response: str, last: str) -> str | None:
        return chosen_letter(response, last)
