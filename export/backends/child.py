"""The second process: do what the first asks for, and send it the outcome."""

import os
import signal
import sys
import traceback

import keras

from .channel import Channel, Outcome
from .copies import Copy


def work(channel: Channel) -> object:
    function, arguments, custom = channel.receive()
    keras.saving.get_custom_objects().update(custom)
    if isinstance(arguments["model"], Copy):
        arguments["model"] = arguments["model"].open()
    return function(**arguments)


def main() -> None:
    # An export that is told to stop cleans up as it does after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    # Whatever else is printed must stay out of the channel.
    os.dup2(2, 1)
    outcome = Outcome.of(work, channel)
    if outcome.error and not type(outcome.error).__module__.startswith("keras_bn"):
        outcome.error.add_note("".join(traceback.format_exception(outcome.error)))
    channel.send(outcome)


if __name__ == "__main__":
    main()
