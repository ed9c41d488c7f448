import pytest

from surgseg.context import Task
from surgseg.context.tasks import read_task_file

TASK = Task("7", ("leftgrasper", "block"), {"on": {0: "no", 1: "yes"}})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "name: 7\nobjects: [leftgrasper, block]\nstates:\n  on: {0: no, 1: yes}"),
        ("a.yaml", "\ufeffName: 7\r\nObjects: leftgrasper, block\r\nStates:\r\n  on: [no, yes]"),
        ("a.yml", "base: &base {0: no}\nname: 7\nobjects: [leftgrasper, block]\nstates: {on: {<<: *base, 1: yes}}"),
        ("a.json", '{\n\t"name": 7,\n\t"objects": ["leftgrasper", "block"],\n\t"states": {"on": ["no", "yes"]}}'),
    ],
)
def test_task_file_variants_give_same_task(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_task_file(tmp_path / name) == TASK


@pytest.mark.parametrize(
    ("states", "cause"),
    [
        ("", "`states` is missing"),
        ("[grip]", "`states` has no codes"),
        ("{grip: {0: free, 0: held}}", "0 is given 2 times"),
        ("{grip: {free: 0}}", "grip has the codes"),
        ("{grip: {0: }}", "not a name"),
    ],
)
def test_invalid_task_file_error_names_cause(tmp_path, states, cause):
    (tmp_path / "a.yaml").write_text(f"name: a\nobjects: block\nstates: {states}")
    with pytest.raises(ValueError, match=f"a.yaml.*{cause}"):
        read_task_file(tmp_path / "a.yaml")
