"""The error for a file that does not do what the model does, and short accounts of others."""

import re


class CheckFailed(Exception):
    """A file does not answer as the model does.

    Attributes:
        stage: The step that went wrong: "fold", "conversion" or "int8".
        layer: The first layer whose output differs, if that is known.
    """

    def __init__(self, message: str, stage: str = "conversion", layer: str | None = None) -> None:
        super().__init__(message)
        self.stage, self.layer = stage, layer


def gist(error: BaseException) -> str:
    """A library's error in one line, without the colours and dumps that Keras adds."""
    text = re.sub(r"\x1b\[\d+m|\{\{.*?\}\}|Exception encountered when calling \S+", "", str(error))
    text = " ".join(re.split("Arguments received by|Full object config|config=", text)[0].split())
    return (text if len(text) <= 240 else f"{text[:240]}...") or type(error).__name__
