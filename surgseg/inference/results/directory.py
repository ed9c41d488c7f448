"""Validates an output directory, and moves a result into it without destroying other files.

A result consists of artifacts: single files, the mask directory of each class, and the COCO directory. The summary
stores one checksum per artifact, which detects later edits.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from surgseg.inference.results.summary import (
    CODES_FILE,
    CONTEXT_FILE,
    EVENTS_FILE,
    GESTURES_FILE,
    METADATA_FILE,
    OBJECTS_FILE,
    OVERLAY_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    Summary,
    compute_summary_checksum,
    read_summary,
)
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY
from surgseg.utils.files import (
    IMAGE_SUFFIXES,
    check_writable,
    compute_checksum,
    find_unused_path,
    list_directories,
    list_files,
)

SINGLE_FILES = (
    OVERLAY_FILE,
    CODES_FILE,
    CONTEXT_FILE,
    EVENTS_FILE,
    GESTURES_FILE,
    OBJECTS_FILE,
    METADATA_FILE,
    REPORT_FILE,
)
OUTPUT_NAMES = (MASK_DIRECTORY, COCO_DIRECTORY, *SINGLE_FILES, SUMMARY_FILE)
REPLACED_DIRECTORY = "replaced"
"""Receives an overwritten result that has no checksums, because edits to it cannot be detected."""


class FileInUseError(PermissionError):
    """A file cannot be replaced. On Windows this happens while another program, such as a spreadsheet, has it open."""


def list_artifacts(directory: Path) -> list[str]:
    """List the artifacts in a directory, whoever wrote them.

    Args:
        directory: A result directory.

    Returns:
        Relative POSIX paths, without the summary.
    """
    class_directories = [f"{MASK_DIRECTORY}/{path.name}" for path in list_directories(directory / MASK_DIRECTORY)]
    return class_directories + [name for name in (COCO_DIRECTORY, *SINGLE_FILES) if os.path.lexists(directory / name)]


def has_unreadable_summary(directory: Path) -> bool:
    """Check whether a directory holds a run's files, but no summary that can be read.

    Args:
        directory: Any directory.

    Returns:
        True if the summary was deleted, damaged or never finished. One file of a result's name may be a coincidence.
    """
    file_count = sum((directory / name).is_file() for name in (SUMMARY_FILE, *SINGLE_FILES))
    has_table = (directory / OBJECTS_FILE).is_file() or (directory / CONTEXT_FILE).is_file()
    return has_table and file_count > 1 and read_summary(directory) is None


def compute_checksums(directory: Path) -> dict[str, str]:
    """Hash the artifacts in a directory.

    Args:
        directory: A result directory.

    Returns:
        The SHA-256 of each artifact, by its relative path.
    """
    return {artifact: _compute_checksum(directory / artifact) for artifact in list_artifacts(directory)}


class OutputDirectory:
    """The directory that a result is written to.

    Args:
        path: The directory. It need not exist.
        overwrite: Whether an existing result may be replaced if it is unmodified.
        inputs: The files and directories that the run reads. They are never replaced.
    """

    def __init__(self, path: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
        self.path = path
        self.overwrite = overwrite
        self.inputs = [Path(input_path).resolve() for input_path in inputs]

    def validate(self) -> None:
        """Check that a result may be written to the directory.

        Raises:
            FileExistsError: If that would replace an input, a modified file, a file that no run wrote or, without
                `overwrite`, a result.
            OSError: If the directory is not writable.
        """
        check_writable(self.path)
        previous = read_summary(self.path)
        if previous is None:
            self.check_replaceable([MASK_DIRECTORY, SUMMARY_FILE, *SINGLE_FILES])
            return
        if not self.overwrite:
            raise FileExistsError(f"{self.path} already holds a result; choose another directory, or pass --overwrite.")
        self.check_replaceable(SINGLE_FILES)
        for artifact in [*self._list_previous_artifacts(), SUMMARY_FILE]:
            self._check_not_input(artifact)
            self._check_unmodified(artifact, previous)

    def check_replaceable(self, artifacts: Iterable[str]) -> None:
        """Check that each artifact is absent or belongs to the previous result.

        Args:
            artifacts: Relative paths.

        Raises:
            FileExistsError: If an artifact exists and no run wrote it.
        """
        previous_artifacts = self._list_previous_artifacts()
        has_result = read_summary(self.path) is not None
        for artifact in artifacts:
            path = self.path / artifact
            # A mask directory outlives its masks if it also holds unrelated files, such as .DS_Store.
            is_leftover = has_result and artifact not in SINGLE_FILES and not _list_artifact_files(path)
            if os.path.lexists(path) and artifact not in previous_artifacts and not is_leftover:
                raise FileExistsError(f"{path} is not from an earlier run; move it, or choose another directory.")

    def publish(self, staging_directory: Path) -> None:
        """Replace the previous result, if any, with a staged one. Call `validate` first.

        Files are only renamed, and an error undoes the renames, so neither result is ever left in part.

        Args:
            staging_directory: Holds the new result, on the same file system. It receives the previous result, unless
                that has no checksums.

        Raises:
            FileInUseError: If a file of the previous result cannot be renamed.
            OSError: If a rename fails for another reason.
        """
        previous = read_summary(self.path)
        previous_artifacts = [*self._list_previous_artifacts(), SUMMARY_FILE] if previous else []
        backup_directory = staging_directory / REPLACED_DIRECTORY
        if previous and "checksums" not in previous:
            backup_directory = find_unused_path(self.path / REPLACED_DIRECTORY)
        renames: list[tuple[Path, Path]] = []
        try:
            for source, target in chain(
                _plan_renames(self.path, previous_artifacts, backup_directory),
                self._plan_publication(staging_directory),
            ):
                _rename(source, target)
                renames.append((source, target))
        except OSError as error:
            for original_path, current_path in reversed(renames):
                _rename(current_path, original_path)
            _remove_empty_directories(backup_directory.parent, backup_directory.name)
            if isinstance(error, PermissionError):
                message = f"Cannot replace {error.filename} ({error.strerror}); close any program that has it open."
                raise FileInUseError(message) from error
            raise

    def _plan_publication(self, staging_directory: Path) -> Iterator[tuple[Path, Path]]:
        for name in OUTPUT_NAMES:
            if (staging_directory / name).exists() and not os.path.lexists(self.path / name) and name != SUMMARY_FILE:
                yield staging_directory / name, self.path / name
        # Directories that also hold unrelated files are merged file by file. The summary is moved last.
        yield from _plan_renames(staging_directory, [*list_artifacts(staging_directory), SUMMARY_FILE], self.path)

    def _list_previous_artifacts(self) -> list[str]:
        previous = read_summary(self.path)
        if previous is None:
            return []
        return [artifact for artifact in list_artifacts(self.path) if self._was_written(artifact, previous)]

    def _was_written(self, artifact: str, previous: Summary) -> bool:
        if "checksums" in previous:
            return artifact in previous["checksums"]
        if Path(artifact).parts[0] not in previous["files"]:
            return False
        # A run writes one mask per class and frame.
        return artifact in SINGLE_FILES or len(_list_artifact_files(self.path / artifact)) == previous["frames"]

    def _check_not_input(self, artifact: str) -> None:
        directory, path = self.path.resolve(), (self.path / artifact).resolve()
        for source in self.inputs:
            contains_artifact = path.is_dir() and path.is_relative_to(source) and source.is_relative_to(directory)
            if source.is_relative_to(path) or contains_artifact:
                raise FileExistsError(
                    f"{source} is an input, which the new result would replace; choose another directory."
                )

    def _check_unmodified(self, artifact: str, previous: Summary) -> None:
        if "checksums" not in previous:
            return
        path = self.path / artifact
        actual = compute_summary_checksum(previous) if artifact == SUMMARY_FILE else _compute_checksum(path)
        if actual != previous["checksums"].get(artifact):
            raise FileExistsError(f"{path} has changed since the run wrote it; move it, or choose another directory.")


def _list_artifact_files(path: Path) -> list[Path]:
    # List the files of an artifact. In a directory, only the file types that a run writes count.
    if not path.is_dir():
        return [path]
    nested_files = [file for subdirectory in list_directories(path) for file in _list_artifact_files(subdirectory)]
    return list_files(path, (*IMAGE_SUFFIXES, ".json")) + nested_files


def _compute_checksum(path: Path) -> str:
    return compute_checksum(_list_artifact_files(path) if path.is_dir() else path)


def _plan_renames(directory: Path, artifacts: Iterable[str], target_directory: Path) -> Iterator[tuple[Path, Path]]:
    # Lazy: the caller renames each file before the emptied directories are removed.
    for artifact in artifacts:
        for path in _list_artifact_files(directory / artifact):
            yield path, target_directory / path.relative_to(directory)
        _remove_empty_directories(directory, artifact)


def _rename(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _remove_empty_directories(directory: Path, artifact: str) -> None:
    deepest_first = [path for path, _, _ in (directory / artifact).walk(top_down=False)]
    for path in [*deepest_first, directory / Path(artifact).parts[0]]:
        with suppress(OSError):  # not empty, or already removed
            path.rmdir()
