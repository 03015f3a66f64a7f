"""When to send a gradient during the backward pass."""


class OfferTiming:
    """A step is expected to have as many backward passes as the one before.

    A wrong guess costs traffic and no more, since the client sends again what has changed.
    """

    def __init__(self) -> None:
        self._passes = 0
        self._expected = 1

    def note_pass(self) -> bool:
        """Returns whether to offer the gradient now."""
        self._passes += 1
        return self._passes == self._expected

    def note_step(self, *, was_changed_afterwards: bool = False) -> None:
        self._expected = 0 if was_changed_afterwards else self._passes or self._expected
        self._passes = 0
