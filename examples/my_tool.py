"""A tool and a reward of your own. Rows name the teacher's calls, which become the oracle:

{"prompt": "How many e are in 'referee'?", "answer": "4",
 "tool_calls": [{"name": "count_letter", "arguments": {"word": "referee", "letter": "e"}}]}

orarl train data.train_files=examples/letters.jsonl tools.functions=examples/my_tool.py:count_letter \\
    reward.function=examples/my_tool.py:reward
"""

from orarl.tools import Episode


def count_letter(word: str, letter: str) -> int:
    """How often a letter occurs in a word."""
    return word.count(letter)


def reward(response: str, answer: object, episode: Episode) -> float:
    """`response` is the final turn. Most of the reward is for the answer, the rest for a call that worked."""
    if episode.stopped:
        return 0.0
    return 0.8 * (response.strip() == str(answer)) + 0.2 * any(not call.failed for call in episode.calls)
