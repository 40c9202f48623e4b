"""Replace an export in its folder all at once, or not at all.

Files are written and checked in a hidden folder beside their destination, then renamed. A file
is ours only while it has the hash in the old `report.json`. That report is the first to leave
and the new one the last to arrive, so a folder with a report always holds a whole export.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from keras_bn import InputError

from .formats import BY_FILE_NAME
from .report import CheckedFile, files_in, sha256

REPORT = "report.json"
STAGING = ".keras-bn-staging"


@dataclass(frozen=True)
class Stored:
    """What the `report.json` of an earlier export lists, and the `int8_tolerance` it was given."""

    files: dict[str, CheckedFile]
    int8_tolerance: float | None = None

    @property
    def hashes(self) -> dict[str, str]:
        return {path: digest for f in self.files.values() for path, digest in f.sha256.items()}


def read_report(folder: Path) -> Stored | None:
    """None unless `folder` has a report of ours. Entries that point elsewhere are ignored."""
    try:
        report = json.loads((folder / REPORT).read_bytes())
        files = [CheckedFile(**file) for file in report["files"]]
        inside = {file.name: file for file in files if _stays_inside(file)}
        tolerance = (report.get("int8") or {}).get("given_tolerance")
        return Stored(inside, tolerance) if "keras-bn" in report["versions"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _stays_inside(file: CheckedFile) -> bool:
    paths = [PurePosixPath(name).parts for name in file.sha256]
    return file.name in BY_FILE_NAME and all(p[:1] == (file.name,) and ".." not in p for p in paths)


def changed_files(folder: Path, file: CheckedFile) -> list[str]:
    """The parts of `file` that are missing from `folder` or have other content."""
    return [name for name, digest in file.sha256.items() if not _holds(folder / name, digest)]


def _holds(path: Path, digest: str) -> bool:
    return path.is_file() and sha256(path) == digest


def local_folder(folder: str | os.PathLike[str]) -> Path:
    # Path has already turned gs://bucket into gs:/bucket. One letter is a Windows drive.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(folder)):
        raise InputError(
            f"{os.fspath(folder)} is a URL. Export to a local folder, and copy that there."
        )
    return Path(folder)


def refuse_to_replace(model: Path, folder: Path) -> None:
    stored = read_report(folder)
    if stored and model.resolve() in {(folder / name).resolve() for name in stored.files}:
        raise InputError(f"This export would replace its own input, {model}. Use another folder.")


@dataclass(frozen=True)
class Stage:
    """Write `names` and the report into `path`, from where they go to `folder`."""

    folder: Path
    names: Collection[str]

    @property
    def path(self) -> Path:
        return self.folder / STAGING / "new"

    def survey(self) -> tuple[list[CheckedFile], list[CheckedFile]]:
        """The earlier export's files that are as we left them, and those that are now the user's.

        Raises `InputError` if a file that is not ours is in the way.
        """
        stored = None if (self.folder / REPORT).is_symlink() else read_report(self.folder)
        listed = stored.files.values() if stored else ()
        present = [file for file in listed if os.path.lexists(self.folder / file.name)]
        ours = [file for file in present if self.untouched(file)]
        theirs = [file for file in present if file not in ours]
        replaceable = {REPORT, *(file.name for file in ours)} if stored else set()
        for name in (REPORT, *self.names):
            if name not in replaceable and self.occupied(name):
                known = any(file.name == name for file in theirs)
                what = "has been changed or linked since" if known else "exists and is not part of"
                raise InputError(
                    f"{self.folder / name} {what} an earlier keras-bn export. "
                    "Move it away, or choose another folder."
                )
        return ours, theirs

    def untouched(self, file: CheckedFile) -> bool:
        """Whether removing it loses nothing: no part has other content, or is behind a link."""
        steps = {step for name in file.sha256 for step in (Path(name), *Path(name).parents[:-1])}
        if any((self.folder / step).is_symlink() for step in steps):
            return False
        return not any((self.folder / name).exists() for name in changed_files(self.folder, file))

    def occupied(self, name: str) -> bool:
        """Other files in a format's folder are in nobody's way, unless they are a model."""
        path = self.folder / name
        kind = BY_FILE_NAME.get(name)
        if kind and kind.marker and path.is_dir() and not path.is_symlink():
            return any(path.glob("*.pb*")) or any(part.is_symlink() for part in path.iterdir())
        return os.path.lexists(path)

    def account(self) -> list[str]:
        """What publishing does to the earlier export's files that it does not replace."""
        ours, theirs = self.survey()
        removed = [file.name for file in ours if file.name not in self.names]
        notes = [f"Removed the earlier export's {', '.join(removed)}."] if removed else []
        return notes + [
            f"Left {file.name} alone: it has been changed or linked since the earlier export."
            for file in theirs
        ]


@contextlib.contextmanager
def staging(folder: Path, names: Collection[str]) -> Iterator[Stage]:
    """A stage whose files are published if the block ends well."""
    hidden, created = folder / STAGING, [p for p in (folder, *folder.parents) if not p.exists()]
    stage = Stage(folder, names)
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        with FileLock(hidden / "lock", timeout=0):
            # A killed export may have left files, or stopped between two renames.
            _roll_back(folder)
            try:
                stage.survey()
                stage.path.mkdir()
                yield stage
                _swap(stage)
            finally:
                _roll_back(folder)
                shutil.rmtree(hidden, ignore_errors=True)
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


def _hashes(folder: Path) -> dict[str, str]:
    stored = read_report(folder)
    return stored.hashes if stored else {}


def _swap(stage: Stage) -> None:
    folder, hidden = stage.folder, stage.path.parent
    ours, _ = stage.survey()
    for name in (REPORT, *(name for file in ours for name in file.sha256)):
        if (folder / name).is_file():
            _move(folder / name, hidden / "old" / name)
    (hidden / "arriving").touch()
    for name in (*_hashes(stage.path), REPORT):
        if os.path.lexists(folder / name):
            raise FileExistsError(f"{name} is in the way")
        _move(stage.path / name, folder / name)


def _roll_back(folder: Path) -> None:
    """Undo an unfinished swap, and empty the stage."""
    new, old, arriving = (folder / STAGING / name for name in ("new", "old", "arriving"))
    earlier = _hashes(old)
    if (new / REPORT).exists():
        for name, digest in _hashes(new).items() if arriving.exists() else ():
            if not (new / name).exists() and _holds(folder / name, digest):
                (folder / name).unlink()
        arriving.unlink(missing_ok=True)
        for name in (*earlier, REPORT):
            if (old / name).exists() and not os.path.lexists(folder / name):
                _move(old / name, folder / name)
    arriving.unlink(missing_ok=True)
    for path in (old, new):
        shutil.rmtree(path, ignore_errors=True)
    for path in {folder / PurePosixPath(name).parts[0] for name in earlier}:
        if path.is_dir() and not path.is_symlink() and not files_in(path):
            shutil.rmtree(path)
