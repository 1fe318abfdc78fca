"""What the rules raise. A message names the cause and the way out, with no full stop."""


class BadCheckpoint(ValueError):
    """A checkpoint or an update does not fit the model. No weight has been changed."""


class NoWeights(BadCheckpoint):
    """The folder holds no weights at all, as before a download."""
