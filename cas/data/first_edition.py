"""A migration: how edition 1 split a text, which kept only exact copies apart.

Studies that were stored with it must meet the same splits again, so nothing here may change.
"""

import hashlib
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cas.data.prepared import Dealt, Draft, decode, encode
from cas.data.text import Segment, Split, cut
from cas.errors import InputError
from cas.files import short_hash

_HELD_OUT: tuple[Split, ...] = ("valid", "test")
_FEWEST_LINES = 10
_USUAL_SHARE, _LARGEST_SHARE = 0.05, 0.15
_ENOUGH_BYTES, _MOST_BYTES = 20_000, 1_000_000
_BLOCK_BYTES, _MOST_BLOCKS = 2_000, 32
_KEY_BYTES = 16
_BLANK = b"-" * _KEY_BYTES

_Place = Callable[[bytes], Split | None]
"""From a line's key to its split, or to None if it is dropped."""


def split_up(draft: Draft, given: Mapping[Split, Iterable[Segment]], folder: Path) -> Dealt:
    """Every line with its split. A held-out split that is not given comes out of train."""
    with TemporaryDirectory(dir=folder) as scratch:
        spools = {split: _spool(text, Path(scratch, split)) for split, text in given.items()}
        if draft.layout == "stream" and not all(split in given for split in _HELD_OUT):
            spools["train"] = _in_short_lines(spools["train"])
        yield from _deal(draft, spools)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Spool:
    """Text waiting to be split, each line behind a key that its duplicates share."""

    path: Path
    lines: int
    """Those that are not blank."""
    size_bytes: int
    longest_bytes: int

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        """Each key, which is hexadecimal or `_BLANK`, with its encoded segment."""
        with self.path.open("rb") as file:
            for line in file:
                yield line[:_KEY_BYTES], line[_KEY_BYTES:]


def _spool(segments: Iterable[Segment], path: Path) -> _Spool:
    lines = size_bytes = longest_bytes = 0
    with path.open("wb") as file:
        for segment in segments:
            key, line = _key(segment.text), encode(segment)
            file.write(key + line)
            lines += key != _BLANK
            size_bytes += len(line)
            longest_bytes = max(longest_bytes, len(line))
    return _Spool(path=path, lines=lines, size_bytes=size_bytes, longest_bytes=longest_bytes)


def _key(text: str) -> bytes:
    """Case and spacing do not tell texts apart, because many tokenizers drop both."""
    plain = " ".join(text.casefold().split()).encode()
    if not plain:
        return _BLANK
    return hashlib.blake2b(plain, digest_size=_KEY_BYTES // 2).hexdigest().encode()


def _in_short_lines(text: _Spool) -> _Spool:
    """Cut finer where a few long lines make up the text, since a split takes whole segments."""
    if text.longest_bytes <= max(text.size_bytes // 20, 1000):
        return text
    most = max(text.size_bytes // 200, 100)
    parts = (part for _, line in text for part in cut(decode(line), most))
    return _spool(parts, text.path.with_suffix(".short"))


def _deal(draft: Draft, given: Mapping[Split, _Spool]) -> Dealt:
    valid, test = (set(_keys(given[split])) if split in given else set() for split in _HELD_OUT)
    in_train = (valid | test).intersection(_keys(given["train"]))
    own = {"valid": valid - in_train, "test": test - in_train - valid}
    for split in filter(own.get, _HELD_OUT):
        yield from _placed(given[split], dict.fromkeys(own[split], split).get, split)
    text, wanted = given["train"], [split for split in _HELD_OUT if not own[split]]
    place: _Place | None = None if wanted else lambda _: "train"
    if not place and draft.layout == "stream" and text.lines >= _FEWEST_LINES:
        place = _by_blocks(text, wanted)
    yield from _placed(text, place or _by_keys(draft.name, text, wanted), "train")


def _by_blocks(text: _Spool, wanted: Sequence[Split]) -> _Place | None:
    """Hold out runs of lines, less those that stand anywhere else. None if few are left."""
    block_of = _blocks(text, wanted)
    held = [(split, key) for at, key in enumerate(_keys(text)) if (split := block_of(at))]
    candidates = {key for _, key in held}
    copies = Counter(key for key in _keys(text) if key in candidates)
    chosen = {key: split for split, key in held if copies[key] == 1}
    left, aimed = Counter(chosen.values()), Counter(split for split, _ in held)
    if any(3 * left[split] <= aimed[split] for split in wanted):
        return None
    return lambda key: chosen.get(key, "train")


def _by_keys(name: str, text: _Spool, wanted: Sequence[Split]) -> _Place:
    """Hold out one copy of each text with a low key, wherever it stands in the file."""
    share, splits = _share(text), len(wanted)
    most = max(round(share * text.lines) * splits, 2000)
    if len(keys := _lowest(_keys(text), most)) < _FEWEST_LINES:
        raise InputError(f"{name} has too little text to set some aside for validation and test.")
    if len(keys) < most:  # These are all the different texts that there are.
        keys = keys[: max(round(share * len(keys)), 1) * splits]
    else:
        keys = keys[: max(bisect(keys, b"%016x" % int(share * splits * 2**64)), splits)]
    unplaced, chosen = {key: wanted[n % splits] for n, key in enumerate(keys)}, set(keys)
    return lambda key: unplaced.pop(key, None) if key in chosen else "train"


def _share(text: _Spool) -> float:
    """How much of the text each held-out split gets."""
    size_bytes = max(text.size_bytes, 1)
    share = min(max(_ENOUGH_BYTES / size_bytes, _USUAL_SHARE), _LARGEST_SHARE)
    return min(share, _MOST_BYTES / size_bytes)


def _blocks(text: _Spool, wanted: Sequence[Split]) -> Callable[[int], Split | None]:
    """One block for each split from every stretch of the text, so that sorting does no harm."""
    per_stretch = min(round(1 / _share(text)), text.lines)
    aim = text.size_bytes // per_stretch // _BLOCK_BYTES
    stretches = min(max(aim, 3), _MOST_BLOCKS, text.lines // per_stretch)
    held: dict[int, Split] = {}
    for stretch in range(stretches):
        blocks = range(stretch * per_stretch, (stretch + 1) * per_stretch)
        held.update(zip(sorted(blocks, key=short_hash), wanted, strict=False))
    return lambda position: held.get(position * stretches * per_stretch // text.lines)


def _lowest(keys: Iterable[bytes], most: int) -> list[bytes]:
    lowest: set[bytes] = set()
    ceiling = b"g"
    for key in keys:
        if key < ceiling:
            lowest.add(key)
            if len(lowest) > 2 * most:
                *kept, ceiling = sorted(lowest)[: most + 1]
                lowest = set(kept)
    return sorted(lowest)[:most]


def _keys(text: _Spool) -> Iterator[bytes]:
    return (key for key, _ in text if key != _BLANK)


def _placed(text: _Spool, place: _Place, top: Split) -> Dealt:
    """A blank line goes where the line above it went; with none above, to `top`."""
    split: Split | None = top
    for key, line in text:
        if key != _BLANK:
            split = place(key)
        if split:
            yield split, line
