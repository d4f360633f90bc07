"""The error for a mistake on the command line."""


class UsageError(Exception):
    """The message is one line."""
