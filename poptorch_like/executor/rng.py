"""An executor's stream of random numbers, and how it follows torch's generator.

The stream is a seed and a count of steps, so that saving those two resumes it exactly. Like an
eager call, a call that draws also advances torch's generator, by one number. That number shows
what the user has done to the generator in between: after a new seed the stream starts anew, and
after a return to an earlier state it returns to where it was then.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch

from poptorch_like.compiler.capture.tracer.recorder import TRACING

_REMEMBERED_CALLS = 1024
"""The first and the latest this many calls since a seed can be returned to."""
_MODULUS = 65521
"""A stream's seed equals torch's modulo this, which shows if the two were restored together."""


class RandomStream:
    _peeked: ClassVar[tuple[int, int]] = (0, 0)
    """The latest number that started streams without being drawn, and how many it started."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros(2, dtype=torch.int64, device="cpu")
            """The seed and the count, which the programs read and write."""
            self._number = torch.zeros((), dtype=torch.int64, device="cpu")
            self._view = self.tensor.detach()
            """While this exists, a device's writes reach the host after each call."""
        self.follows_torch = True
        """False under `Options.randomSeed`, which alone decides the stream."""
        self._torch_seed: int | None = None
        self._first_number = 0
        """What torch's generator gives first after it is seeded with `_torch_seed`."""
        self._is_restored = False
        self._earliest: dict[int, list[int]] = {}
        self._latest: dict[int, list[int]] = {}
        """These two hold the state with which a call began, by the number that it drew."""

    def before_call(self) -> None:
        if self.follows_torch:
            with TRACING:  # A trace in another thread has seeded the generator for itself.
                self._follow(self._draw(), 0)
            self._is_restored = False

    def state(self) -> list[int]:
        """The state with which the next call would begin. torch's generator stays as it is."""
        if self.follows_torch:
            with TRACING:
                number, (latest, count) = self._peek(), RandomStream._peeked
                count = count if number == latest else 0
                RandomStream._peeked = number, count + self._follow(number, count)
        return list(self._view.tolist())

    def restore(self, state: Sequence[int]) -> None:
        """Go on from `state`, whatever has been done to torch's generator so far."""
        state = [(number + 2**63) % 2**64 - 2**63 for number in state]
        self._set(state)
        with TRACING:
            self._note_seed(torch.initial_seed())
            self._earliest, self._latest, self._is_restored = {self._peek(): state}, {}, True

    def _follow(self, number: int, shift: int) -> bool:
        """Take the state that goes with the generator's `number`. True if a new stream starts."""
        seed, state = torch.initial_seed(), self._view.tolist()
        is_reseeded = seed != self._torch_seed
        if is_reseeded:
            self._note_seed(seed)
            is_reseeded = not (self._is_restored and (state[0] - seed) % _MODULUS == 0)
        if earlier := self._earliest.get(number) or self._latest.get(number):
            if earlier != state:
                self._set(earlier)
            return False
        if starts := is_reseeded or number == self._first_number:
            state = [(number // _MODULUS // 2 + shift) * _MODULUS + seed % _MODULUS, 0]
            self._set(state)
            self._earliest, self._latest = {}, self._latest | self._earliest
        is_early = len(self._earliest) < _REMEMBERED_CALLS
        (self._earliest if is_early else self._latest)[number] = state
        while len(self._latest) > _REMEMBERED_CALLS:
            del self._latest[next(iter(self._latest))]
        return starts

    def _note_seed(self, seed: int) -> None:
        self._torch_seed = seed
        self._first_number = self._draw(torch.Generator().manual_seed(seed))

    def _draw(self, generator: torch.Generator | None = None) -> int:
        return int(self._number.random_(generator=generator))

    def _peek(self) -> int:
        return self._draw(torch.default_generator.clone_state())

    def _set(self, state: Sequence[int]) -> None:
        self._view.copy_(torch.tensor(state, device="cpu"))
