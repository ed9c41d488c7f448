import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from surgseg.utils.files import create_staging_directory, lock_path, remove_stale_staging_directories, write_atomically

WRITER_SCRIPT = """
import sys
from pathlib import Path
from surgseg.utils.files import write_atomically
with write_atomically(Path(sys.argv[1])) as staged:
    staged.write_text("partial")
    print(flush=True)
    sys.stdin.read()
"""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def write_directory(path, name):
    with write_atomically(path) as staged:
        staged.mkdir()
        (staged / name).touch()


def test_staging_directory_has_default_permissions(tmp_path):
    (tmp_path / "plain").mkdir()
    with create_staging_directory(tmp_path) as directory:
        assert directory.stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("keep_on_error", [False, True])
def test_staging_directory_survives_error_only_on_request(tmp_path, keep_on_error):
    with pytest.raises(KeyboardInterrupt), create_staging_directory(tmp_path, keep_on_error=keep_on_error) as directory:
        raise KeyboardInterrupt
    assert list_names(tmp_path) == ([directory.name] if keep_on_error else [])


def test_cleanup_removes_only_unlocked_staging_directories_with_prefix(tmp_path):
    unrelated = [".notes.partial", ".other.0123abcd.partial"]
    for name in [*unrelated, ".k3_x9q0z.partial"]:
        (tmp_path / name).mkdir()
    with create_staging_directory(tmp_path) as active_directory:
        remove_stale_staging_directories(tmp_path)
        assert active_directory.is_dir()
    assert list_names(tmp_path) == unrelated


def test_atomic_write_removes_staging_of_other_process_only_after_kill(tmp_path):
    path = tmp_path / "result"
    command = [sys.executable, "-c", WRITER_SCRIPT, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        write_directory(path, "first")
        assert len(list(tmp_path.glob(".*.partial/result"))) == 1
        process.kill()
    write_directory(path, "second")
    assert list_names(tmp_path) == ["result"]
    assert list_names(path) == ["second"]


def test_atomic_write_restores_directory_if_rename_fails(tmp_path, monkeypatch):
    def deny_rename(source, destination):
        raise PermissionError

    write_directory(tmp_path / "result", "first")
    monkeypatch.setattr(Path, "replace", deny_rename)
    with pytest.raises(PermissionError):
        write_directory(tmp_path / "result", "second")
    assert list_names(tmp_path / "result") == ["first"]


def test_atomic_write_does_not_replace_directory_with_file(tmp_path):
    write_directory(tmp_path / "result", "first")
    with pytest.raises((IsADirectoryError, PermissionError)), write_atomically(tmp_path / "result") as staged:
        staged.touch()
    assert list_names(tmp_path / "result") == ["first"]


def test_lock_excludes_other_threads_until_released(tmp_path):
    def acquire_and_release():
        with lock_path(tmp_path / "result"):
            pass

    with ThreadPoolExecutor(1) as executor:
        with lock_path(tmp_path / "result"), pytest.raises(FileExistsError, match="Another run is writing"):
            executor.submit(acquire_and_release).result()
        executor.submit(acquire_and_release).result()
    assert list_names(tmp_path) == []
