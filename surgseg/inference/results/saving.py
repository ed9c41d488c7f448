"""Saves a video's results through a staging directory, and keeps the finished frames if the run stops."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from surgseg.context.labels import Labels
from surgseg.inference.results.directory import (
    OUTPUT_NAMES,
    FileInUseError,
    OutputDirectory,
    compute_checksums,
    list_artifacts,
)
from surgseg.inference.results.result import Result
from surgseg.inference.results.summary import (
    FORMAT_VERSION,
    SUMMARY_FILE,
    Summary,
    compute_summary_checksum,
    read_summary,
    write_summary,
)
from surgseg.inference.results.writers import OutputOptions, ResultWriter
from surgseg.media.live import LiveVideo
from surgseg.media.video import DEFAULT_FPS, BrokenVideoError, Video
from surgseg.utils.files import create_staging_directory, find_unused_path, lock_path, remove_stale_staging_directories
from surgseg.utils.signals import DeferredSignals, describe_error

INCOMPLETE_DIRECTORY = "incomplete"
"""Receives an interrupted run if the previous result is complete or longer."""
CONFLICT_DIRECTORY = "new"
"""Receives a run that turns out to be unable to replace the previous result."""
RESERVED_BYTES = 100_000
"""Preallocated twice, so that a full disk leaves room to close the files and to write the summary."""


def save_results(
    results: Iterable[Result],
    folder: str | Path,
    masks: bool = False,
    overlay: bool = True,
    overwrite: bool = False,
    fps: float = DEFAULT_FPS,
    labels: Labels | None = None,
    about: Mapping[str, object] | None = None,
    live: bool = False,
    *,
    coco: bool = False,
    video: Video | LiveVideo | None = None,
    inputs: Iterable[str | Path] = (),
) -> Summary:
    """Stream a video's results to a directory. The files get their final names only at the end.

    If an exception, Ctrl-C or SIGTERM stops the run, the finished frames are kept and marked as incomplete, and the
    exception is re-raised.

    Args:
        results: As yielded by `Pipeline.run`.
        folder: The output directory.
        masks: Whether to write `masks/<class>/frame_0001.png`.
        overlay: Whether to write `overlay.mp4`.
        overwrite: Whether to replace an unmodified result in `folder`.
        fps: The overlay's nominal frame rate. Each frame keeps its own timestamp.
        labels: Ground-truth context, for the agreement scores and the report.
        about: Further summary entries, such as `source`.
        live: Whether the source is endless, so that Ctrl-C ends it and the result counts as complete.
        coco: Whether to write `coco/`, with the frames and one COCO file, for CVAT.
        video: The source of `results`. It gives the pixel aspect ratio and, if live, the count of dropped frames.
        inputs: Further files and directories that the run reads. Like `video`, they are never replaced.

    Returns:
        The content of `summary.json`.

    Raises:
        FileExistsError: If the result would replace an input, a modified or unrelated file or, without `overwrite`,
            another result.
        OSError: If `folder` is not writable, or another program has a file of the previous result open.
        ValueError: If `results` is empty and `folder` holds a result.
    """
    directory = Path(folder)
    output = OutputDirectory(directory, overwrite, [*inputs, video.path] if isinstance(video, Video) else inputs)
    output.validate()
    pixel_aspect = video.pixel_aspect() if isinstance(video, Video) else 1.0
    options = OutputOptions(masks=masks, coco=coco, overlay=overlay, fps=fps, pixel_aspect=pixel_aspect, labels=labels)

    is_new_directory = not directory.exists()
    summary = None
    with DeferredSignals() as signals:
        with create_staging_directory(directory, keep_on_error=True) as staging_directory:
            writer = ResultWriter(staging_directory, options)
            error = _write_frames(results, writer, output, signals)
            if live and writer.frame_count and isinstance(error, KeyboardInterrupt):
                error = video.get_damage_error() if isinstance(video, LiveVideo) else None
            if not error and not writer.frame_count and read_summary(directory):
                error = ValueError(f"The source has no frames to replace the result in {directory} with.")
            if writer.frame_count or not error:
                entries = {**(about or {}), **({"dropped": video.dropped} if isinstance(video, LiveVideo) else {})}
                try:
                    summary, error = _finalize_result(writer, entries, error)
                    error = _publish_result(staging_directory, summary, output, error)
                except OSError as publish_error:
                    publish_error.add_note(f"The partial result is in {staging_directory}.")
                    raise
        if is_new_directory and not any(directory.iterdir()):
            directory.rmdir()
        if summary and (error is None or isinstance(error, BrokenVideoError)):  # the whole source was processed
            remove_stale_staging_directories(directory)
        if error:
            raise error
    assert summary is not None
    return summary


def _write_frames(
    results: Iterable[Result], writer: ResultWriter, output: OutputDirectory, signals: DeferredSignals
) -> BaseException | None:
    # Write and close the streamed files, and return the first exception. Signals are deferred while writing.
    first_error: BaseException | None = None
    reserve_path = writer.directory / ".reserve"
    try:
        reserve_path.write_bytes(bytes(RESERVED_BYTES))
        (writer.directory / SUMMARY_FILE).write_bytes(bytes(RESERVED_BYTES))
        for result in signals.iterate_interruptibly(results):
            if not writer.frame_count:
                output.check_replaceable(writer.list_directories(result))  # the first frame gives the class names
            writer.add(result)
    except BaseException as error:
        first_error = error
    reserve_path.unlink(missing_ok=True)
    try:
        writer.close()
    except Exception as error:
        return first_error or error
    return first_error


def _finalize_result(
    writer: ResultWriter, entries: Summary, error: BaseException | None
) -> tuple[Summary, BaseException | None]:
    # Write the report and the summary, and return the summary and the first exception.
    summary = {"surgseg_format_version": FORMAT_VERSION, **entries, "frames": writer.frame_count}
    summary["frames_per_second"] = writer.frames_per_second
    try:
        summary |= writer.finalize(summary | _describe_outcome(error))
    except Exception as report_error:
        error = error or report_error
    summary |= _describe_outcome(error)
    summary["files"] = [name for name in OUTPUT_NAMES if (writer.directory / name).exists()]
    summary["checksums"] = compute_checksums(writer.directory) | {SUMMARY_FILE: compute_summary_checksum(summary)}
    write_summary(writer.directory, summary)
    return summary, error


def _describe_outcome(error: BaseException | None) -> Summary:
    if error is None:
        return {"complete": True}
    outcome: Summary = {"complete": False, "error": describe_error(error)}
    if isinstance(error, BrokenVideoError):
        outcome["damaged_frames"] = error.damage.frames
    return outcome


def _publish_result(
    staging_directory: Path, summary: Summary, output: OutputDirectory, error: BaseException | None
) -> BaseException | None:
    # Moves the result to `output` or, if the previous result must stay, to a subdirectory. Returns the first exception.
    previous = read_summary(output.path)
    subdirectory = None
    if error and previous and (previous["complete"] or previous["frames"] > summary["frames"]):
        subdirectory = INCOMPLETE_DIRECTORY
    else:
        try:
            with lock_path(output.path / SUMMARY_FILE):
                output.validate()
                output.check_replaceable(list_artifacts(staging_directory))
                output.publish(staging_directory)
        except (FileExistsError, FileInUseError) as conflict:
            subdirectory, error = CONFLICT_DIRECTORY, error or conflict
    if subdirectory:
        output = OutputDirectory(find_unused_path(output.path / subdirectory), overwrite=False)
        output.publish(staging_directory)
    if error:
        suffix = ", and the previous result is unchanged" if subdirectory else ""
        error.add_note(f"The processed frames are in {output.path}{suffix}.")
    return error
