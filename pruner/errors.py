"""Errors whose message is meant for the user: the CLI prints them without a traceback."""


class PrunerError(ValueError):
    """A recipe, checkpoint, model or argument that cannot be used as given."""


class PruningWarning(UserWarning):
    """Pruning went ahead, but the result is probably not what was wanted."""


class RecipeError(PrunerError):
    """A valid recipe that does not fit the tensors that it was given."""
