"""Replace an export in its folder all at once, or not at all.

Files are written and checked in a hidden folder beside their destination, then renamed. The old
`report.json` says which files are ours. It is the first to leave and the new one the last to
arrive, so a folder with a report always holds a whole export.
"""

import contextlib
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from keras_bn import InputError

from .formats import FORMATS
from .report import files_in

REPORT = "report.json"
STAGING = ".keras-bn-staging"
_ROOTS = {name for kind in FORMATS.values() for name in (kind.file_name, kind.int8_name)}


def listed_files(folder: Path) -> list[str]:
    """The files of the export in `folder`, its report first; none if no report of ours is there."""
    try:
        report = json.loads((folder / REPORT).read_bytes())
        paths = [PurePosixPath(name) for file in report["files"] for name in file["sha256"]]
        ours = "keras-bn" in report["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    inside = [p for p in paths if p.parts and p.parts[0] in _ROOTS and ".." not in p.parts]
    return [REPORT, *map(str, inside)] if ours else []


def _refuse_foreign(folder: Path, names: Collection[str]) -> None:
    ours = listed_files(folder)
    for name in (REPORT, *names):
        path = folder / name
        owned = name in ours or any(other.startswith(f"{name}/") for other in ours)
        # Files that the user keeps in saved_model/ are in nobody's way, unless they are a model.
        spare = (
            name == FORMATS["saved_model"].file_name
            and path.is_dir()
            and not any(path.glob("*.pb*"))
        )
        if (path.exists() or path.is_symlink()) and not owned and not spare:
            raise InputError(
                f"{path} exists and is not part of an earlier keras-bn export. "
                "Move it away, or choose another folder."
            )


@contextlib.contextmanager
def staging(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """A folder to write `names` and the report into. They are published if the block ends well."""
    stage, created = folder / STAGING, [p for p in (folder, *folder.parents) if not p.exists()]
    try:
        stage.mkdir(parents=True, exist_ok=True)
        with FileLock(stage / "lock", timeout=0):
            # A killed export may have left files, or stopped between two renames.
            _roll_back(folder, stage)
            try:
                _refuse_foreign(folder, names)
                (stage / "new").mkdir()
                yield stage / "new"
                _swap(folder, stage)
            finally:
                _roll_back(folder, stage)
                shutil.rmtree(stage, ignore_errors=True)
    except Timeout:
        raise InputError(f"Another export is writing to {folder}. Wait for it to end.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror or error}. "
            "Free some space or choose another folder. Nothing in it was changed."
        ) from error
    finally:
        for path in created:
            with contextlib.suppress(OSError):
                path.rmdir()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _swap(folder: Path, stage: Path) -> None:
    for name in listed_files(folder):
        if (folder / name).is_file():
            _move(folder / name, stage / "old" / name)
    (stage / "arriving").touch()
    for name in reversed(listed_files(stage / "new")):
        if (folder / name).exists():
            raise FileExistsError(f"{name} is in the way")
        _move(stage / "new" / name, folder / name)


def _roll_back(folder: Path, stage: Path) -> None:
    """Undo an unfinished swap, and empty the stage."""
    new, old = stage / "new", stage / "old"
    if (new / REPORT).exists():
        for name in listed_files(new) if (stage / "arriving").exists() else ():
            if not (new / name).exists():
                (folder / name).unlink(missing_ok=True)
        (stage / "arriving").unlink(missing_ok=True)
        for name in reversed(listed_files(old)):
            if (old / name).exists():
                _move(old / name, folder / name)
    (stage / "arriving").unlink(missing_ok=True)
    for path in (old, new):
        shutil.rmtree(path, ignore_errors=True)
    saved_model = folder / FORMATS["saved_model"].file_name
    if "saved_model" not in "".join(listed_files(folder)) and _was_emptied(saved_model):
        shutil.rmtree(saved_model)


def _was_emptied(path: Path) -> bool:
    return (path / "variables").is_dir() and not path.is_symlink() and not files_in(path)
