"""The errors that reach a user as a message instead of a traceback."""


class HostprepError(Exception):
    """Something failed; the message says what, and the remedy what to do about it."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy


class InputError(HostprepError):
    """A file, flag or inventory is wrong. Raised before anything is changed."""


class NewerFormatError(HostprepError):
    """A later release has written the file."""


class UnreachableError(HostprepError):
    """The command cannot go on without a host that does not answer."""


class UnsupportedError(HostprepError):
    """This machine cannot have the thing; the message says why."""


class UnreadableError(HostprepError):
    """The thing may be there, but could not be looked at."""


class NeedsRootError(UnreadableError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "Run the command with sudo.")


class RefusalError(Exception):
    """Training must not go on. The message says what will help, and the cause whether a restart may."""

    def __init__(self, message: str, cause: str = "refused") -> None:
        super().__init__(message)
        self.cause = cause
