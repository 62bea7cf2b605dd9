"""The errors that users see: always a cause and a remedy, never a traceback."""

from impasto_system.actions import Action

_LONGEST_REFUSAL = 1500


class ImpastoError(Exception):
    """An expected failure, with a cause and a remedy to show to the user.

    `advice` is shown by both the CLI and the GUI, so commands and buttons belong in `actions`.
    """

    exit_status = 1

    def __init__(self, cause: str, advice: str, *actions: Action) -> None:
        super().__init__(cause, advice, *actions)
        self.cause = cause
        self.advice = advice
        self.actions = actions

    @property
    def remedy(self) -> str:
        """The advice and the actions, worded for a terminal or a log."""
        return " ".join([self.advice, *map(str, self.actions)]).strip()

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without calling `__init__`, whose signature differs between subclasses."""
        return Exception.__new__, (type(self), *self.args), self.__dict__


class Refused(ImpastoError):
    """The input cannot be used, and nothing was changed."""

    exit_status = 2

    def __init__(self, cause: str, advice: str, *actions: Action) -> None:
        super().__init__(_shortened(cause), _shortened(advice), *actions)


def _shortened(text: str) -> str:
    """Cut the middle out of a long message, since a refusal may quote input of any length."""
    kept = _LONGEST_REFUSAL // 4
    return text if len(text) <= _LONGEST_REFUSAL else f"{text[:kept]} ... {text[-kept:]}"


def require_known_format(found: object, known: int, what: object) -> None:
    """Refuse a stored file that a later release wrote."""
    if not isinstance(found, int) or found > known:
        raise Refused(
            f"{what} has format {found!r}, and this Impasto reads formats up to {known}.",
            "Update Impasto to open it.",
        )
