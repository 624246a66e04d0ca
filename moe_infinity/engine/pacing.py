"""Keep an agent's long prompt from holding up its side requests, such as for a title. Numbers only.

Any other lone prompt goes in as few steps as memory allows, which is fastest.
"""

_MOST_STALLED = 0.2  # of a step, for its chunk to be large enough
_TOKENS_PER_SIDE_STEP = 16  # of the prompt; so streams get about a third of the time


class Pacing:
    def __init__(self, usual_chunk: int) -> None:
        self.chunk = usual_chunk  # the largest for an agent's prompt
        self._side_steps = 0

    def note_chunk(self, tokens: int) -> None:
        self._side_steps = tokens // _TOKENS_PER_SIDE_STEP

    def note_stalls(self, tokens: int, share: float) -> None:
        """Each chunk reads the experts again, so chunks grow until the reading is hidden."""
        if share > _MOST_STALLED and 2 * tokens > self.chunk:
            self.chunk *= 2

    def takes_side_step(self) -> bool:
        """Whether the next step is for the streams alone."""
        is_due, self._side_steps = self._side_steps > 0, max(0, self._side_steps - 1)
        return is_due
