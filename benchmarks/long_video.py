"""Measures memory and latency over a looped Suturing video.

python benchmarks/long_video.py VIDEO.avi OUT [MINUTES]
"""

import time
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import psutil

import surgseg
from surgseg.inference.jobs.videos import VideoRunner
from surgseg.inference.results import Result

FRAMES_PER_MINUTE = 60 * 30


def write_looped_video(source: Path, destination: Path, frame_count: int) -> None:
    with av.open(str(source), "r") as video, av.open(str(destination), "w") as looped_video:
        source_stream = video.streams.video[0]
        stream = looped_video.add_stream_from_template(source_stream, opaque=True)
        packets = [(bytes(packet), packet.is_keyframe) for packet in video.demux(source_stream) if packet.size]
        assert source_stream.time_base is not None
        for index, (content, is_keyframe) in enumerate(islice(cycle(packets), frame_count)):
            packet = av.Packet(content)
            packet.stream, packet.is_keyframe, packet.time_base = stream, is_keyframe, source_stream.time_base
            packet.pts = packet.dts = index
            looped_video.mux(packet)


def monitor_results(results: Iterable[Result], minutes: int) -> Iterator[Result]:
    """Print the peak memory and the latency. The latter is CPU time, so that other programs do not affect it."""
    process, reported_minutes = psutil.Process(), {1, *range(10, minutes, 10), minutes}
    peak_bytes, previous_count, previous_time = 0, 0, 0.0
    for frame_count, result in enumerate(results, 1):
        if frame_count % 10 == 0:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        minute = frame_count / FRAMES_PER_MINUTE
        if minute in reported_minutes:
            milliseconds = 1000 * (time.process_time() - previous_time) / (frame_count - previous_count)
            print(f"minute {minute:.0f}: peak {peak_bytes / 1e6:.0f} MB, {milliseconds:.1f} ms a frame", flush=True)
        if frame_count == 1 or minute in reported_minutes:
            previous_count, previous_time = frame_count, time.process_time()
        yield result


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("minutes", type=int, nargs="?", default=60)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        looped_video = Path(scratch, "hour.avi")
        write_looped_video(arguments.video, looped_video, arguments.minutes * FRAMES_PER_MINUTE)
        pipeline = surgseg.Pipeline("suturing")
        runner = VideoRunner(pipeline, progress=lambda results, _: monitor_results(results, arguments.minutes))
        runner.run(looped_video, arguments.out)


if __name__ == "__main__":
    main()
