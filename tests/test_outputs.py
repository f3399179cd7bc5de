import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from cas.errors import InputError
from cas.outputs import Output, check_files, check_folder, output_file, output_folder

pytestmark = pytest.mark.usefixtures("fresh_home")


def saved(path, text="precious"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write(path, text="new", named_after=None, inputs=()):
    check_files([output := Output(path, named_after)], inputs)
    with output_file(output) as scratch:
        scratch.write_text(text)


def export(out, replacing=(), names=("config.json", "model.safetensors")):
    with output_folder(out, replacing) as scratch:
        for name in names:
            (scratch / name).write_text("new")


def contents(folder):
    return {file.name: file.is_file() and file.read_text() for file in folder.iterdir()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_an_input_is_not_replaced_under_any_name(tmp_path):
    source = saved(tmp_path / "in" / "a.txt")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("in/a.txt", "in/../in/a.txt", "soft", "hard"):
        with pytest.raises(InputError, match="also an input"):
            write(tmp_path / name, inputs=[source])
    with pytest.raises(InputError, match="read as input"):
        write(source, inputs=[source.parent])
    assert source.read_text() == "precious"


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin", "model.onnx"])
def test_no_file_of_a_model_is_replaced_but_an_output_beside_them_is(tmp_path, weights):
    files = [saved(tmp_path / "m" / name) for name in (weights, "config.json", "vocab.txt")]
    (tmp_path / "link").symlink_to(files[1])
    (tmp_path / "m" / "merges.txt").symlink_to(saved(tmp_path / "blobs" / "4f2a"))
    for path in (
        *files,
        tmp_path / "link",
        tmp_path / "m/merges.txt",
        tmp_path / "m/b.safetensors",
    ):
        with pytest.raises(InputError, match="a model's"):
            write(path)
    write(tmp_path / "m" / "kept.txt", "first")
    write(tmp_path / "m" / "kept.txt", "second")
    assert sorted(contents(tmp_path / "m").values()) == [*["precious"] * 4, "second"]


def test_databases_and_what_cas_keeps_are_not_written(tmp_path, fresh_home):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE t (x)")
    for name in ("other.db", "other.db-wal"):
        with pytest.raises(InputError, match="database"):
            write(tmp_path / name)
    for name in ("studies/key/texts.jsonl", "cache/text/key/train", "uploads/id/a.txt", "cas.db"):
        with pytest.raises(InputError, match="CAS's own"):
            write(saved(fresh_home / name))
    with pytest.raises(InputError, match="CAS's own"):
        check_folder(fresh_home / "cache" / "bases" / "mine")
    write(fresh_home / "kept.txt")
    export(fresh_home / "model")


def test_a_file_whose_name_cas_chose_replaces_only_its_unchanged_predecessor(tmp_path):
    with pytest.raises(InputError, match="not an earlier output"):
        write(saved(tmp_path / "theirs.txt"), named_after="in/theirs.txt")
    for text in ("first", "second"):
        write(out := tmp_path / "deep" / "a.txt", text, "january/a.txt")
    with pytest.raises(InputError, match="not an earlier output"):
        write(out, named_after="february/a.txt")
    assert out.read_text() == "second"
    with pytest.raises(InputError, match="not an earlier output"):
        write(saved(out, "edited since"), named_after="january/a.txt")


@pytest.mark.parametrize("second", ["a", "link", "a/b"])
def test_two_outputs_never_share_a_place(tmp_path, second):
    (tmp_path / "link").symlink_to("a")
    with pytest.raises(InputError, match="Two of the outputs"):
        check_files([Output(tmp_path / "a"), Output(tmp_path / second, "input")])


@pytest.mark.parametrize("name", [".", "missing/a", "file/a", "loop", "x" * 300, "nul\0"])
def test_an_impossible_place_is_refused_before_the_work(tmp_path, name):
    saved(tmp_path / "file")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="Cannot write"):
        check_files([Output(tmp_path / name)])
    if name != "missing/a":
        with pytest.raises(InputError):
            check_folder(tmp_path / name)


def test_modes_and_links_are_kept_and_new_outputs_get_the_usual_modes(tmp_path):
    saved(tmp_path / "private").chmod(0o600)
    (tmp_path / "link").symlink_to("private")
    (tmp_path / "closed").mkdir(mode=0o700)
    (tmp_path / "usual").mkdir()
    for name in ("link", "file"):
        write(tmp_path / name)
    for name in ("closed", "folder"):
        export(tmp_path / name)
    assert (mode(tmp_path / "private"), mode(tmp_path / "closed")) == (0o600, 0o700)
    assert (tmp_path / "private").read_text() == "new"
    assert mode(tmp_path / "folder") == mode(tmp_path / "usual")
    assert mode(tmp_path / "file") == mode(saved(tmp_path / "usual" / "file"))


def test_a_failure_leaves_everything_as_it_was(tmp_path):
    saved(tmp_path / "old")
    (tmp_path / "empty").mkdir()
    with pytest.raises(KeyboardInterrupt), output_file(Output(tmp_path / "old")) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    for name in ("empty", "new"):
        with pytest.raises(KeyboardInterrupt), output_folder(tmp_path / name) as scratch:
            saved(scratch / "config.json")
            raise KeyboardInterrupt
    assert contents(tmp_path) == {"old": "precious", "empty": False}
    assert not contents(tmp_path / "empty")


def test_a_folder_that_is_filled_during_the_work_is_not_written(tmp_path):
    with pytest.raises(InputError, match="holds something"), output_folder(tmp_path / "m") as new:
        saved(new / "config.json", "new")
        saved(tmp_path / "m" / "config.json")
    assert contents(tmp_path / "m") == {"config.json": "precious"}


def test_a_model_replaces_only_its_earlier_files(tmp_path):
    out = tmp_path / "m"
    export(out, names=("config.json", "model.safetensors", "blend.safetensors"))
    earlier = list(out.iterdir())
    for file in earlier:
        saved(file, "old").chmod(0o640)
    saved(out / "README.md")
    with pytest.raises(InputError, match=r"README\.md has been added"):
        export(out, earlier, ("config.json", "README.md"))
    assert sorted(contents(out).values()) == ["old", "old", "old", "precious"]
    export(out, earlier)
    assert contents(out) == {
        "config.json": "new",
        "model.safetensors": "new",
        "README.md": "precious",
    }
    assert mode(out / "config.json") == mode(out / "model.safetensors") == 0o640


KILLED = """
import os, sys
from pathlib import Path
from cas.outputs import Output, output_file, output_folder
place = Path(sys.argv[1])
new, old = place / "new", place / "old"
with output_file(Output(place / "file")), output_folder(new), output_folder(old):
    os._exit(0)
"""


def test_what_a_killed_run_left_goes_with_the_next(tmp_path):
    (place := tmp_path / "place").joinpath("old").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", KILLED, place], check=True)
    assert len(list(place.rglob(".*"))) == 3
    write(place / "file")
    export(place / "new")
    export(place / "old")
    assert not list(place.rglob(".*"))


MOUNTED = """
import sys
from pathlib import Path
from subprocess import run
from tests.test_outputs import export, write
place = Path(sys.argv[1])
run(["mount", "--bind", place / "sealed", place / "sealed"], check=True)
run(["mount", "-o", "remount,ro,bind", place / "sealed"], check=True)
for source, target in (("volume", "model"), ("a", "kept"), ("b", "sealed/kept")):
    run(["mount", "--bind", place / source, place / target], check=True)
export(place / "model")
write(place / "kept")
write(place / "sealed" / "kept")
"""


def test_a_mounted_folder_or_file_is_written_as_a_container_needs(tmp_path):
    """The mounts are in a namespace of the test's own."""
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(["env", *private, "true"], capture_output=True).returncode:
        pytest.skip("This system gives no private mount namespace.")
    for name in ("volume/lost+found", "model"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("a", "b", "kept", "sealed/kept"):
        saved(tmp_path / name, "old")
    subprocess.run([*private, sys.executable, "-c", MOUNTED, tmp_path], check=True)
    assert sorted(contents(tmp_path / "volume")) == [
        "config.json",
        "lost+found",
        "model.safetensors",
    ]
    assert [(tmp_path / name).read_text() for name in "ab"] == ["new", "new"]
