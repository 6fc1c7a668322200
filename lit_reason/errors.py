"""The one error that users are meant to see."""


class UserError(Exception):
    """Bad input or settings. The message is one line that names the cause and the cure."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
