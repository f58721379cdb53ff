"""The error type for a user's mistake. It is in this package because every layer above raises it."""


class UserError(ValueError):
    """An invalid argument, setting or file. The command line prints its message without a traceback."""
