from contextlib import suppress
from dataclasses import fields
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas.errors import InputError
from cas_spaces.architecture import Architecture, Traits, describe_move
from cas_spaces.coordinates import COORDINATES
from cas_spaces.coordinates.freeze import FreezeSpace
from cas_spaces.coordinates.rnn import RnnSpace
from cas_spaces.space import PRESETS, Space, as_toml, load_space

TRAITS = Traits(
    name="b",
    depth=6,
    width=32,
    block_parameters=1000,
    block_sides=500,
    vocabulary_size=100,
    max_window=64,
    readouts=("shift", "query"),
    objectives=("causal", "permutation"),
    memory=16,
)
START = Architecture(base="b", depth=6, memory=16)


def test_the_default_preset_spells_out_the_defaults():
    assert load_space("default") == Space()


@pytest.mark.parametrize("given", [*PRESETS, {"learning_rates": [1e-5], "rnn": {"widths": [8]}}])
def test_a_space_is_read_back_from_its_toml(tmp_path, given):
    (path := tmp_path / "space.toml").write_text(as_toml(space := load_space(given)))
    assert load_space(str(path)) == space


def test_the_paper_preset_has_only_the_papers_moves():
    space = load_space("paper")
    assert (space.readouts, space.rnn.kinds, space.rnn.residual) == (("shift",), ("lstm",), False)
    assert sorted(space.rnn.positions(12)) == [0, 12]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_changes_only_the_keys_that_it_has(tmp_path, encoding):
    path = tmp_path / "space.toml"
    path.write_bytes('dropouts = [0.2]\r\n[rnn]\r\nkinds = ["gru"]\r\n'.encode(encoding))
    assert load_space(str(path)) == Space(dropouts=(0.2,), rnn=RnnSpace(kinds=("gru",)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dropout = [0.1]", "dropout: no such key"),
        ("[rnn]\nkind = 1", "rnn.kind: no such key"),
        ('heads = ["big"]', "heads.0"),
        ("heads = []", "from 1 to 32 values"),
        ("learning_rates = [-1]", "learning rate cannot be"),
        ("[rnn]\nwidths = [99999]", "width cannot be"),
        ("format = 99", "Upgrade CAS"),
        ("heads = [", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 70000, "not a space file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "space.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_space(str(tmp_path / "space.toml"))


@given(
    key=st.sampled_from([field.name for kind in (Space, RnnSpace) for field in fields(kind)]),
    value=st.sampled_from(["[]", "[0]", "[nan]", "[inf]", '["x"]', "true", "{}", "[[1]]", "1e99"]),
    table=st.sampled_from(["", "[rnn]\n", "[freeze]\n"]),
)
def test_any_value_gives_a_space_or_a_clear_error(tmp_path_factory, key, value, table):
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_text(f"{table}{key} = {value}")
    with suppress(InputError):
        assert isinstance(load_space(str(path)), Space)


@given(st.sampled_from(PRESETS), st.lists(st.sampled_from(list(COORDINATES))), st.integers(0, 99))
def test_any_walk_of_moves_stays_in_the_space(preset, coordinates, seed):
    space, at, rng = load_space(preset), START, Random(seed)
    for coordinate in coordinates:
        if found := space.neighbours(coordinate, at, TRAITS, rng):
            assert at not in found
            moved = rng.choice(found)
            assert describe_move(at, moved) != "control"
            at = moved
        TRAITS.check(at)
        assert len(at.rnns) <= space.rnn.most
        assert all(rnn in space.rnn.choices(TRAITS, rnn.position) for rnn in at.rnns)
        assert at.frozen_embeddings <= space.freeze.embeddings
        assert (at.head in space.heads) and (at.readout in space.readouts)


def test_a_closed_coordinate_has_no_moves():
    space = Space(freeze=FreezeSpace(blocks=False, embeddings=False), rnn=RnnSpace(most=0))
    for coordinate in ("freeze", "rnn"):
        assert space.neighbours(coordinate, START, TRAITS, Random(0)) == []


def test_freezing_does_not_only_go_bottom_up():
    found = Space().neighbours("freeze", START, TRAITS, Random(0))
    assert any(other.frozen and 0 not in other.frozen for other in found)
