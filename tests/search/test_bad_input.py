import sys
from importlib.metadata import version

import pytest

import cas as library
from cas.cli.main import main
from cas.store.studies import open_studies


@pytest.fixture
def command(monkeypatch, capsys, fresh_home, without_ray):
    """Runs `cas` in this process, to spare each case the imports."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cas", *map(str, arguments)])
        monkeypatch.setattr("cas.cli.main.show_notices", lambda debug: None)
        monkeypatch.setattr("cas.cli.options.seconds_since_start", lambda: 0)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flag", "value", "remedy"),
    [
        ("--encoding", "klingon", "klingon"),
        ("--budget", "soon", "45s, 10min"),
        ("--budget", "0.1s", "Give at least"),
        ("--base", "bert-tinny", "Did you mean bert-tiny"),
        ("--base", "./nowhere", "not a folder"),
        ("--strategy", "magic", "coordinate, paper"),
        ("--space", "nowhere.toml", "default, paper"),
        ("--data", "nowhere.txt", "nowhere.txt"),
        ("--workers", "0", "from 1"),
        ("--steps", "0", "from 1"),
        ("--seed", "-1", "from 0"),
        ("--device", "tpu", "cuda"),
        ("--study", "", "printable"),
        ("--storage", "mysql://user:secret@host/db", "postgresql://"),
        ("--nonsense", "1", "--nonsense"),
    ],
)
def test_a_bad_search_exits_2_with_the_remedy_and_leaves_no_study(
    command, flags, flag, value, remedy
):
    status, output, errors = command("search", *flags, "--budget", "5min", flag, value)
    assert (status, output) == (2, "")
    assert remedy in errors
    assert "secret" not in errors
    with open_studies() as studies:
        assert studies.all() == []


@pytest.mark.parametrize(
    ("flag", "value", "remedy"),
    [
        ("--freeze", "0-8", "blocks 0 to 2"),
        ("--rnn", "lstm:8@4", "from 0 to 3"),
        ("--rnn", "lstm:8193@0", "from 1 to 8192"),
        ("--rnn", "big", "lstm:256@12"),
        ("--memory", "8", "leave out --memory"),
        ("--objective", "permutation", "use causal"),
        ("--like", "nothing", "no study named"),
        ("--out", __file__, "new or empty folder"),
    ],
)
def test_a_bad_training_exits_2(command, flags, tmp_path, flag, value, remedy):
    given = ["--budget", "1min", "--out", tmp_path / "model", flag, value]
    status, _, errors = command("train", *flags, *given)
    assert (status, remedy in errors) == (2, True)
    assert not (tmp_path / "model").exists()
    assert library.status() == []


@pytest.mark.parametrize("name", ["status", "resume", "stop", "delete"])
def test_an_unknown_study_exits_2(command, name):
    status, _, errors = command(name, "nothing")
    assert (status, "no study named 'nothing'" in errors) == (2, True)


def test_a_dry_run_prints_the_plan_alone_and_stores_nothing(command, flags, caplog):
    status, output, _ = command(
        "search", *flags, "--budget", "1gpu-hours", "--device", "cpu", "--dry-run"
    )
    assert status == 0
    assert all(word in output for word in ("Search", "tokens", "memory", "disk"))
    assert caplog.text.count("counts as one device") == 1
    with open_studies() as studies:
        assert studies.all() == []


def test_german_text_with_an_uncased_base_is_warned_about(command, tiny_base, tmp_path, caplog):
    lines = (f"Über {count} Brücken müssen Bären gehen" for count in range(200))
    (tmp_path / "de.txt").write_text("\n".join(lines))
    command(
        "search",
        "--base",
        tiny_base(),
        "--data",
        tmp_path / "de.txt",
        "--budget",
        "5min",
        "--dry-run",
    )
    assert "case and accents will be lost" in caplog.text


def test_a_bad_ray_address_exits_2(cas, flags, fresh_home):
    done = cas("search", *flags, "--budget", "5min", "--ray-address", "nonsense", status=2)
    assert "HOST:PORT" in done.stderr
    assert library.status() == []


def test_the_version_is_printed(command):
    assert command("--version")[:2] == (0, f"cas {version('cas-lm')}\n")
