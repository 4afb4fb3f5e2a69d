"""A small game with hidden state, written as an environment for TRL's `environment_factory`.

orarl train examples/maze.yaml
"""

import random

SIDES = "left", "right"


class Maze:
    """The way out leads through two rooms. Each has a sign, and the red ones lie."""

    def reset(self, seed: int, **_: object) -> str:
        chance = random.Random(seed)
        self.rooms = [(chance.choice(SIDES), chance.choice(["green", "red"])) for _ in range(2)]
        self.passed, self.done = 0, False
        return f"Get out of the maze. {self._sign()}"

    def go(self, side: str) -> str:
        """Take a door.

        Args:
            side: left or right.
        """
        if side != self.rooms[self.passed][0]:
            self.done = True
            return "A dead end."
        self.passed += 1
        self.done = self.passed == len(self.rooms)
        return "You are out." if self.done else self._sign()

    def get_reward(self) -> float:
        return self.passed / len(self.rooms)

    def _sign(self) -> str:
        way, colour = self.rooms[self.passed]
        return f"A {colour} sign says {way if colour == 'green' else SIDES[1 - SIDES.index(way)]}."
