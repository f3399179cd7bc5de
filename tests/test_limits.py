"""Files past the real limits are refused by a process that has little memory and little time."""

import gzip
import resource
import zipfile

import pytest

from tests import tiny

MEMORY_BYTES, CPU_SECONDS = 1_500_000_000, 60


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


def long_row(folder):
    (folder / "a.csv").write_text("text\n" + "word " * 7_000_000)
    return "--data", folder / "a.csv"


def deep_json(folder):
    (folder / "a.jsonl").write_text("[" * 1_000_000)
    return "--data", folder / "a.jsonl"


def swelling_gzip(folder):
    (folder / "a.txt.gz").write_bytes(gzip.compress(b"a line\n" * 1_000_000) * 100)
    return "--data", folder / "a.txt.gz"


def swelling_zip(folder):
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", b"a line\n" * 40_000_000)
    return "--data", folder / "a.zip"


def endless_base(folder):
    tiny.MAKERS["bert"](folder)
    tiny.edit_config(folder, num_hidden_layers=10**9)
    return "--base", folder


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (long_row, "limit of 32,000,000 characters"),
        (deep_json, "100"),
        (swelling_gzip, "unpacks to more than"),
        (swelling_zip, "unpacks to more than"),
        (endless_base, "less than or equal to 512"),
    ],
)
@pytest.mark.quick_for("swelling_zip", "endless_base")
def test_it_is_refused(cas, tiny_base, corpus_folder, tmp_path, make, says):
    sound = {"--base": tiny_base(), "--data": corpus_folder, "--budget": "1h"}
    flags = (f"{flag}={value}" for flag, value in (sound | dict([make(tmp_path)])).items())
    assert says in cas("search", *flags, status=2, preexec_fn=cap).stderr
