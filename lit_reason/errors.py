"""The errors that users are meant to see."""


class UserError(Exception):
    """Bad input or settings. The message is one line that names the cause and the cure."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


class CleanStop(Exception):
    """The run must end early. Every rank raises this together, between two steps' updates, so it is safe to save."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
