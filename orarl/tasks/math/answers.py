"""Find the answer that a text marks as final: in answer tags, in a box, or on a line of its own."""

import re
import unicodedata

from orarl.tasks.parsing import last_payload

LOOKAHEAD_CHARACTERS = 99  # how far after a `####` line more text is looked for

# "#### 18", or "Answer: 18" in one of several languages.
_ANSWER_WORDS = r"A|Answer|(?:The )?final answer|Respuesta|Resposta|Réponse|Antwort|Ответ|(?:最终|最終)?答案|答え?|정답"
_ANSWER_LINE = re.compile(
    rf"(?P<marker>####[# \t]*|^[# \t]{{0,9}}(?:{_ANSWER_WORDS})[ \t]?:[ \t]*)(?P<answer>\S.*)$",
    re.IGNORECASE | re.MULTILINE,
)
# "### Final Answer", with the answer on the next line.
_ANSWER_HEADING = re.compile(r"^#{1,6}[ \t]*(?:Final )?answer:?[ \t]*\n\s{0,9}", re.IGNORECASE | re.MULTILINE)
# The title of a step: "Step 1", "2. Add them".
_STEP_TITLE = re.compile(r"[^\W\d]+ ?\d+\b(?:[.:)].*|$)|\d+[.:)] +[^\W\d]{2}|第")
_HEADING_OR_STEP_NUMBER = re.compile(r"^[ \t]*(?:#{1,6} .*|Step \d+\b)", re.IGNORECASE | re.MULTILINE)
# Markdown's emphasis, as in **18**, but not a product or a power, as in 2*x or x**-2.
_EMPHASIS = re.compile(
    r"""
      (?<![\w)^*{}]) [*`]{1,3} (?=[^\s*])            # opening
    | (?<=[^\s^*{]) [*`]{1,3} (?![\w(*\\]|-[\d(])    # closing
    | (?<!\w)__ | __(?!\w)
    """,
    re.VERBOSE,
)
_BRACE = re.compile(r"(?P<box>\\boxed ?\{)|\\[{}]|[{}]")
# What may stand between the boxes of one answer.
_BETWEEN_BOXES = re.compile(
    r"""
    (?: [\s$,;&/、和或与] | \band\b | \bor\b            # a separator
      | \\[][(),; \\] | \\q?quad | \\text\{ | \}      # LaTeX's spacing and delimiters
      | \b[a-zA-Z](?:_\{?\d)?\s?=                     # x =
    ){0,40}
    """,
    re.VERBOSE,
)
# A number that a word follows, like the 4 of "In 4 weeks he earns 200". It is no part of a list or a calculation.
_NUMBER_BEFORE_WORD = re.compile(r"\d[%$,]{0,2} (?=(?!and\b|dozen|hundred|thousand|[mb]illion)[a-z]{3}|is )")

_FULLWIDTH_OFFSET = ord("！") - ord("!")
_TO_ASCII: dict[int, int | str] = {code: code - _FULLWIDTH_OFFSET for code in range(ord("！"), ord("～") + 1)}
_TO_ASCII[ord("\N{IDEOGRAPHIC SPACE}")] = " "
_TO_ASCII[ord("\N{IDEOGRAPHIC FULL STOP}")] = "."
_TO_ASCII[ord("\N{MINUS SIGN}")] = "-"
_TO_ASCII[ord("\N{ARABIC DECIMAL SEPARATOR}")] = "."
_NON_ASCII_DIGIT = re.compile(r"[^\D0-9]")


def final_answer(text: str) -> str | None:
    """Return the answer that a text marks as final, or None.

    A box comes first, then answer tags, then the last answer line. Boxes that stand side by side are one answer, a
    list, so several guesses earn nothing. A box after other words replaces those before it.
    """
    text = to_plain_text(text)
    payload = last_payload(text)
    boxes = _last_boxes(payload or text)
    if boxes:
        return ", ".join(boxes) or None
    if payload:
        return payload
    lines = _answer_lines(_ANSWER_HEADING.sub("Answer: ", text))
    return lines[-1]["answer"].strip() if lines else None


def unmarked_answer(text: str) -> str:
    """Return the last claim of a text that marks no answer: its last sentence with mathematics in it.

    Earlier numbers that only count something are cut off, so "In 4 weeks he earns 200." gives "weeks he earns 200.".
    """
    text = _HEADING_OR_STEP_NUMBER.sub("", to_plain_text(text))
    sentences = [sentence.strip() for sentence in re.split(r"(?<=[.!?])\s|\n", text) if sentence.strip()]
    if not sentences:
        return ""
    with_mathematics = [sentence for sentence in sentences if re.search(r"\d|\\\w", sentence)]
    sentence = with_mathematics[-1] if with_mathematics else sentences[-1]

    last_digit = max(sentence.rfind(digit) for digit in "0123456789")
    start = 0
    for number in _NUMBER_BEFORE_WORD.finditer(sentence):
        if number.end() < last_digit:
            start = number.end()
    return sentence[start:].strip()


def to_plain_text(text: str) -> str:
    """Remove Markdown's emphasis, and write the digits and the wide signs of any script in ASCII."""
    if not text.isascii():
        text = text.translate(_TO_ASCII)
        text = _NON_ASCII_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0])), text)
    return _EMPHASIS.sub("", text)


def remove_answer_lines(text: str) -> str:
    """Return a text without its answer lines, such as "#### 18"."""
    pieces = []
    start = 0
    for line in _answer_lines(text):
        pieces.append(text[start : line.start()])
        start = line.end()
    pieces.append(text[start:])
    return "".join(pieces)


def boxed_spans(text: str) -> list[tuple[int, int]]:
    r"""Return where the content of each closed `\boxed{...}` starts and ends, in the order in which they close."""
    spans = []
    open_braces: list[int | None] = []  # For a box, where its content starts. For any other brace, None.
    for brace in _BRACE.finditer(text):
        if brace["box"]:
            open_braces.append(brace.end())
        elif brace[0] == "{":
            open_braces.append(None)
        elif brace[0] == "}" and open_braces:
            start = open_braces.pop()
            if start is not None:
                spans.append((start, brace.start()))
    return spans


def _last_boxes(text: str) -> list[str]:
    """Return the distinct contents of the last box and of those that stand side by side with it."""
    contents: list[str] = []
    next_box_start = len(text) + 1  # The boxes are read from the last to the first.
    for start, end in reversed(boxed_spans(text)):
        if end >= next_box_start:
            continue  # This box is nested in the one that was just taken.
        if contents and not _BETWEEN_BOXES.fullmatch(text, end + 1, next_box_start):
            break
        contents.append(text[start:end].strip())
        next_box_start = text.rindex("\\boxed", 0, start)
    return list(dict.fromkeys(reversed(contents)))


def _answer_lines(text: str) -> list[re.Match[str]]:
    """Return the lines that state a final answer, in order.

    `####` marks GSM8K's answers, but it also starts a Markdown heading. It is taken for a heading if a title follows,
    if the text after it comes to other numbers, or if it has no number and the text goes on.
    """
    lines = []
    later_numbers: set[str] = set()
    unread_end = len(text)  # The lines are read from the last to the first.
    for line in reversed(list(_ANSWER_LINE.finditer(text))):
        later_numbers.update(re.findall(r"\d+", text[line.end() : unread_end]))
        unread_end = line.end()
        if line["marker"].startswith("####"):
            numbers = set(re.findall(r"\d+", line["answer"]))
            text_goes_on = bool(text[line.end() : line.end() + LOOKAHEAD_CHARACTERS].strip())
            if _STEP_TITLE.match(line["answer"]) or not later_numbers <= numbers or (text_goes_on and not numbers):
                continue
        lines.append(line)
    return lines[::-1]
