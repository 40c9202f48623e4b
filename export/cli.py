"""The keras-bn command."""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import platform
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .errors import CheckFailed
from .formats import DEFAULT_FORMATS, FORMATS
from .quiet import quietly


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="keras-bn",
        description="Fold batch normalization, export, and check the files.",
        epilog="Exit status: 0 fine, 1 a check failed, 2 bad usage or input, 3 a bug in keras-bn.",
    )
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Callable[..., Any]:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        add(
            "model",
            metavar="MODEL",
            type=Path,
            help="a .keras or .h5 file, a Keras 2 SavedModel, or a JSON file beside its weights",
        )
        add("--data", help="real inputs: x.npy, x.npz[:KEY], t.csv, an image folder or tfds:NAME")
        add("--labels", metavar="NAME", help="the column or .npz key that holds the labels")
        add(
            "--pixel-range",
            nargs=2,
            type=float,
            metavar=("LOW", "HIGH"),
            help="what 0 and 255 become in an image folder; default: 0 255",
        )
        add(
            "--input-shape",
            nargs="+",
            metavar="[NAME=]SIZES",
            help="each input's axes after the batch, with None for a free one: None,None,3",
        )
        add("--verbose", action="store_true", help="show what the libraries print")
        add("--json", action="store_true", help="print the report as JSON")
        add(
            "--import",
            dest="modules",
            metavar="MODULE",
            action="append",
            default=[],
            help="a module or .py file that defines custom layers; may be repeated",
        )
        add("--unsafe", action="store_true", help="load Python lambdas, which runs the file's code")
        if name != "inspect":
            add(
                "--tolerance",
                type=float,
                help="of each output channel's size; 1e-4 for float32 by default",
            )
        return add

    add = command("export", "fold, write ONNX and a SavedModel, and check them")
    add("-o", "--output", metavar="DIR", required=True, help="the folder to write to")
    add("--format", nargs="+", action="extend", choices=FORMATS, help="default: onnx saved_model")
    add("--int8", action="store_true", help="also write quantised files; needs --data")
    add(
        "--int8-tolerance", type=float, help="share of changed answers, or relative error, to allow"
    )
    add = command("verify", "check a file from any exporter against the model")
    add("artifact", metavar="ARTIFACT", type=Path, help="an exported file, or an export folder")
    add = command("inspect", "list each BN, whether it folds, and what is wrong with it")
    add("--plot", metavar="FILE", type=Path, help="draw stored against measured statistics")
    return top


def _execute(options: argparse.Namespace, progress: Callable[[str], None]) -> Any:
    from . import pipeline, publishing
    from .model import import_modules, open_model

    import_modules(options.modules)
    model = open_model(options.model, safe_mode=not options.unsafe)
    names = ("data", "labels", "pixel_range", "input_shape")
    shared = {name: getattr(options, name) for name in names}
    shared["progress"] = progress
    if options.command == "inspect":
        from .inspection import inspect

        return inspect(model, plot=options.plot, **shared)
    if options.command == "verify":
        return pipeline.verify(model, options.artifact, tolerance=options.tolerance, **shared)
    publishing.refuse_to_replace(options.model, Path(options.output))
    return pipeline.export(
        model,
        options.output,
        formats=options.format or DEFAULT_FORMATS,
        tolerance=options.tolerance,
        int8=options.int8,
        int8_tolerance=options.int8_tolerance,
        **shared,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = parser().parse_args(arguments)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if options.verbose else "3")
    try:
        return _report(options)
    except Exception as error:
        traceback.print_exc()
        print("This is a bug in keras-bn. Please report it with the lines above.", file=sys.stderr)
        if options.json:
            print(json.dumps({"ok": False, "error": repr(error)}, indent=2))
        return 3


def _report(options: argparse.Namespace) -> int:
    start = time.monotonic()
    libraries = contextlib.nullcontext(sys.stderr) if options.verbose else quietly()
    # Standard output is for the report alone.
    with libraries as terminal, contextlib.redirect_stdout(sys.stderr):

        def progress(step: str) -> None:
            print(f"[{time.monotonic() - start:5.1f} s] {step}", file=terminal, flush=True)

        progress("Loading TensorFlow and the model")
        from keras_bn import InputError
        from keras_bn.text import printable

        try:
            outcome = _execute(options, progress)
        except (CheckFailed, InputError) as error:
            outcome = error
    if not isinstance(outcome, Exception):
        print(json.dumps(outcome.to_dict(), indent=2) if options.json else outcome)
        return 0 if outcome.ok else 1
    print("error:", "\n".join(map(printable, str(outcome).split("\n"))), file=sys.stderr)
    if options.json:
        print(json.dumps({"ok": False, "error": str(outcome), **vars(outcome)}, indent=2))
    return 1 if isinstance(outcome, CheckFailed) else 2


def _tune_memory() -> None:
    """Settings for a short process that copies large arrays."""
    # Importing TensorFlow makes millions of objects that live to the end; scanning them is waste.
    gc.set_threshold(200_000, 50, 100)
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed blocks: handing them back makes each new array fault its pages in again.
        for option in (-1, -3):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 2**30)


def run() -> None:
    """`main` as a process of its own."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # An export that is told to stop cleans up as it does after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _tune_memory()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = main()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = 130
    gc.freeze()
    sys.exit(status)
