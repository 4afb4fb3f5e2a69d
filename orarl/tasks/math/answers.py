"""Find the answer that a text marks as final: tagged, boxed, or on a line of its own."""

import re
import unicodedata

from orarl.tasks.parsing import last_block

_WORDS = r"A|Answer|(?:The )?final answer|Respuesta|Resposta|Réponse|Antwort|Ответ|(?:最终|最終)?答案|答え?|정답"
_FINAL_LINE = re.compile(rf"(####[# \t]*|^[# \t]{{0,9}}(?:{_WORDS})[ \t]?:[ \t]*)(\S.*)$", re.I | re.M)
_ANSWER_HEADING = re.compile(r"^#{1,6}[ \t]*(?:Final )?answer:?[ \t]*\n\s{0,9}", re.I | re.M)
_TITLE = re.compile(r"(?:[^\W\d]+ ?\d+\b(?:[.:)].*|$)|\d+[.:)] +[^\W\d]{2}|第)")  # Step 1; 2. Add them
_EMPHASIS = re.compile(
    r"(?<![\w)^*{}])[*`]{1,3}(?=[^\s*])|(?<=[^\s^*{])[*`]{1,3}(?![\w(*\\]|-[\d(])|(?<!\w)__|__(?!\w)"
)
# What may stand between the boxes of one answer.
_JOINT = re.compile(
    r"(?:[\s$,;&/、和或与]|\\[][(),; \\]|\\q?quad|\\text\{|\}|\band\b|\bor\b|\b[a-zA-Z](?:_\{?\d)?\s?=){0,40}"
)
# A number that a word follows, as in "In 4 weeks he earns 200". It is no part of a list or a calculation.
_COUNTED = re.compile(r"\d[%$,]{0,2} (?=(?!and\b|dozen|hundred|thousand|[mb]illion)[a-z]{3}|is )")
_WIDE = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: " ", 0x3002: ".", 0x2212: "-", 0x66B: "."}


def boxed_spans(text: str) -> list[tuple[int, int]]:
    """Where the content of each closed \\boxed{...} starts and ends, in order of closing."""
    spans = []
    opened: list[int | None] = []  # per open brace: where its content starts, if it is a box
    for match in re.finditer(r"\\boxed ?\{|\\[{}]|[{}]", text):
        if match[0] == "}" and opened:
            if (start := opened.pop()) is not None:
                spans.append((start, match.start()))
        elif match[0] not in ("}", "\\{", "\\}"):
            opened.append(None if match[0] == "{" else match.end())
    return spans


def plain(text: str) -> str:
    """Without Markdown's emphasis, and with the digits and wide signs of any script in ASCII."""
    if not text.isascii():
        text = re.sub(r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0])), text.translate(_WIDE))
    return _EMPHASIS.sub("", text)


def final_answer(text: str) -> str | None:
    """Boxes that stand side by side are one answer, a list. A box after other words replaces those before it."""
    text = plain(text)
    block = last_block(text)
    if boxes := _last_boxes(block or text):
        return ", ".join(boxes) or None
    lines = _final_lines(_ANSWER_HEADING.sub("Answer: ", text))
    return block or (lines[-1][2].strip() if lines else None)


def without_final_lines(text: str) -> str:
    edges = [0, *(edge for line in _final_lines(text) for edge in line.span()), len(text)]
    return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def unmarked_answer(text: str) -> str:
    """Return the last claim of a text that marks no answer: its last sentence with a digit, from the last number on."""
    text = re.sub(r"^[ \t]*(?:#{1,6} .*|Step \d+\b)", "", plain(text), flags=re.M | re.I)  # these numbers count steps
    sentences = [sentence.strip() for sentence in re.split(r"(?<=[.!?])\s|\n", text) if sentence.strip()]
    sentence = next((sentence for sentence in reversed(sentences) if re.search(r"\d|\\\w", sentence)), "")
    sentence = sentence or "".join(sentences[-1:])
    last_digit = max(map(sentence.rfind, "0123456789"))
    earlier = [number.end() for number in _COUNTED.finditer(sentence) if number.end() < last_digit]
    return sentence[max(earlier, default=0) :].strip()


def _last_boxes(text: str) -> list[str]:
    boxes: list[str] = []
    edge = len(text) + 1
    for start, end in reversed(boxed_spans(text)):
        if end >= edge:  # inside the box that was just taken
            continue
        if boxes and not _JOINT.fullmatch(text, end + 1, edge):
            break
        boxes.append(text[start:end].strip())
        edge = text.rindex("\\boxed", 0, start)
    return list(dict.fromkeys(reversed(boxes)))


def _final_lines(text: str) -> list[re.Match[str]]:
    """`####` also starts a heading. That is what it is before a title, or before text that comes to other numbers."""
    lines, later, edge = [], set[str](), len(text)
    for line in reversed(list(_FINAL_LINE.finditer(text))):
        later.update(re.findall(r"\d+", text[line.end() : edge]))
        own, edge = set(re.findall(r"\d+", line[2])), line.end()
        followed = bool(text[line.end() : line.end() + 99].strip())
        if not line[1].startswith("####") or not (_TITLE.match(line[2]) or later - own or (followed and not own)):
            lines.append(line)
    return lines[::-1]
