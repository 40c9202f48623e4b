"""The error for a model, file or data set that the user has to mend."""


class InputError(ValueError):
    """Bad input. The message names the cause and the fix."""
