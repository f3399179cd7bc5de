"""Wrong types and keys, and a space as a dict."""

import inspect

import pytest

import cas
from cas.run.manage import settings_for
from cas.schemas.requests import StudyRequest
from cas_spaces.space import load_space

_REQUIRED = {"base": "b", "budget": "1h", "study": "s", "out": "o", "model": "m"}


@pytest.mark.parametrize("name", ["search", "train", "resume", "export", "evaluate", "load"])
def test_no_keyword_takes_just_any_object(name, fresh_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = inspect.signature(function := getattr(cas, name)).parameters
    for keyword in known.keys() - {"dry_run", "progress", "keep_whitespace", "select"}:
        given = {key: _REQUIRED[key] for key in _REQUIRED.keys() & known} | {keyword: object()}
        with pytest.raises(cas.InputError, match=r"(?i)object|input should|storage|callbacks"):
            function(**given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cas.search("b", 60), r"valid string, not this int. Wall time \(45s"),
        (lambda: cas.search("b", "1h", space=["paper"]), "valid string, or a valid dictionary"),
        (lambda: cas.search("b", "1h", space={"dropout": [0]}), "dropout: no such key.* dropouts,"),
        (lambda: cas.search("b", "1h", space={"rnn": {"kind": 1}}), "use kinds, layers, most,"),
        (lambda: cas.search("b", "1h", space={"heads": ["x"]}), "'pretrained', 'linear' or"),
        (lambda: cas.search("b", "1h", callbacks=print), "a list of functions"),
        (lambda: cas.search("b", "1h", select="cer"), "'perplexity' or 'wer', or callable"),
        (lambda: cas.search("b", "1h", select="wer"), "--tune-on together"),
        (lambda: cas.search("b", "1h", select="wer", tune_on=[{"hyps": []}]), "List 1: hyps"),
        (lambda: cas.load({"study": "s"}), 'give its "study"'),
        (lambda: cas.compare(["a", "b"]), "not this list"),
        (lambda: cas.status(1), "not this int"),
        (lambda: cas.texts(None), "not NoneType"),
    ],
)
def test_a_mistake_is_answered_with_what_is_right(call, message, fresh_home):
    with pytest.raises(cas.InputError, match=message):
        call()


def test_a_dict_is_the_space_that_its_file_would_be(tmp_path):
    (file := tmp_path / "space.toml").write_text('dropouts = [0, 0.1]\nrnn = { kinds = ["gru"] }')
    space = {"dropouts": (0, 0.1), "rnn": {"kinds": ["gru"]}, "format": 3}
    settings = settings_for(StudyRequest.of(base="b", budget="1h", space=space))
    assert settings.space == load_space(str(file)) != load_space("default")
    assert "format" in space
