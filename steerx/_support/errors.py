"""Errors whose remedy is spelt one way in Python and another on the command line."""


class TransferError(ValueError):
    """Something was made for another model. ``remedy`` is how a caller says that this is meant."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem, self.remedy = problem, remedy

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy} if that is meant"
