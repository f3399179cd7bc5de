"""The progress bar, and Optuna's callbacks."""

import logging
import sys

import pytest
from optuna.study import MaxTrialsCallback

import cas
from cas.progress import Bar


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_the_bar_is_drawn_only_where_someone_watches(place, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    for is_shown in (None, False):
        (bar := Bar(is_shown)).doing("Reading")
        logging.getLogger("cas").warning("A note.")
        drawn = capsys.readouterr().err
        bar.close()
        assert ("Reading" in drawn) == (place != "log" and is_shown is None)
        assert not drawn.removesuffix("A note.\n").endswith("Reading")


def test_callbacks_hear_of_each_trial_once_and_can_stop_or_break_the_study(search, capsys):
    heard = []

    def listen(study, trial):
        assert study.trials[trial.number].value == trial.value
        heard.append((trial.number, trial.value, trial.params["learning_rate"]))

    def fail(study, trial):
        raise KeyError("the user's own")

    study = search(callbacks=[listen, MaxTrialsCallback(2)], progress=True)
    assert (study["state"], len(study["trials"]), len(heard)) == ("stopped", 2, 2)
    drawn = capsys.readouterr()
    assert "best perplexity so far" in drawn.err and not drawn.out
    with pytest.raises(KeyError, match="the user's own"):
        cas.resume("s", callbacks=[listen, fail])
    study = cas.resume("s", callbacks=(listen,))
    assert study["state"] == "finished"
    assert heard == [(each["number"], each["word_perplexity"], 3e-3) for each in study["trials"]]
