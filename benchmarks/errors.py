"""The ways in which a benchmark can go wrong."""


class UsageError(Exception):
    """The options or the input files are wrong. The message names the way out."""


class StepFailed(Exception):
    """A server that is still alive did not do what a step asked for."""


class ServerCrashed(Exception):
    """The server exited, or dropped a connection."""
