"""Times `surgseg run` and release 0.2.0, which is taken from git, on the same machine.

python benchmarks/against_release.py VIDEO [--avx2]
"""

import os
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from surgseg.inference.results import read_summary

ROOT = Path(__file__).parent.parent
RELEASE_COMMIT = "aae0173"
CLI_CODE = "import sys; from surgseg.cli import main; sys.exit(main())"
FIRST_RESULT_CODE = "import sys, surgseg; next(surgseg.Pipeline('suturing').run(sys.argv[1]))"
# The release asks torch and OpenVINO for the CPU's features, and both ignore ONEDNN_MAX_CPU_ISA.
RELEASE_AVX2_PATCH = """
import torch, surgseg.inference.backends as backends
torch.cpu._is_vnni_supported = lambda: False
backends.openvino_core().set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})
"""


def extract_release(directory: Path) -> Path:
    archive, release = directory / "release.zip", directory / "release"
    subprocess.run(["git", "archive", RELEASE_COMMIT, "-o", archive], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, release)
    subprocess.run([sys.executable, "-m", "compileall", "-q", release / "surgseg"], check=True)
    return release


def compare_with_release(video: Path, limit_to_avx2: bool, scratch: Path) -> None:
    release = extract_release(scratch)
    environment = os.environ | {"SURGSEG_CACHE": str(scratch / "cache")}
    if limit_to_avx2:
        environment["ONEDNN_MAX_CPU_ISA"] = "AVX2"

    def time_process(source_tree: Path, code: str, *arguments: str | Path) -> float:
        patch = RELEASE_AVX2_PATCH if source_tree == release and limit_to_avx2 else ""
        command = [sys.executable, "-c", patch + code, *map(str, arguments)]
        start = time.perf_counter()
        subprocess.run(command, cwd=source_tree, env=environment, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    def time_run(label: str, source_tree: Path, *options: str, baseline_seconds: float | None = None) -> float:
        output = scratch / f"result of {label}"
        seconds = time_process(source_tree, CLI_CODE, "run", video, "--task", "suturing", "--out", output, *options)
        summary = read_summary(output)
        assert summary is not None
        fps, speedup = summary["frames"] / seconds, (baseline_seconds or seconds) / seconds
        print(f"{label}: {seconds:.1f} s, {fps:.0f} frames a second, {speedup:.2f} times", flush=True)
        return seconds

    release_seconds = time_run("release", release, "--no-overlay")
    time_run("first start", ROOT, "--no-overlay", baseline_seconds=release_seconds)
    time_run("later start", ROOT, "--no-overlay", baseline_seconds=release_seconds)
    time_run("with the overlay", ROOT, baseline_seconds=release_seconds)
    release_latency, latency = (time_process(tree, FIRST_RESULT_CODE, video) for tree in (release, ROOT))
    print(f"first result: {release_latency:.1f} s in the release, {latency:.1f} s on a later start")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--avx2", action="store_true", help="on a newer CPU, use no instructions beyond AVX2")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        compare_with_release(arguments.video.absolute(), arguments.avx2, Path(scratch))


if __name__ == "__main__":
    main()
