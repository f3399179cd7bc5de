"""How edition 1 split a text. It kept only exact copies apart.

Studies that were stored with it must get the same splits again, so no result here may change.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from cas.data.prepared import Draft, SplitLines, decode
from cas.data.shingles import Hashes
from cas.data.spool import BLANK, DROPPED, MIN_ROWS, TEST, TRAIN, VALID, Places, Spool
from cas.data.text import SPLITS, Split
from cas.errors import InputError
from cas.files import short_hash


def split_exactly(draft: Draft, given: Mapping[Split, Spool]) -> SplitLines:
    """Every line with its split. A held-out split that is not given comes out of train."""
    keys = {name: np.fromiter(map(_key, text.lines()), np.uint64) for name, text in given.items()}
    taken, missing = keys["train"], []
    for split in (VALID, TEST):
        own = keys.get(SPLITS[split], taken[:0])
        places = np.select([own == 0, np.isin(own, taken)], [BLANK, DROPPED], split)
        taken = np.concatenate([taken, own])
        if split in places:
            yield from given[SPLITS[split]].placed([places], split, draft)
        else:
            missing.append(split)
    text, is_written = given["train"], keys["train"] > 0
    places = np.where(is_written, TRAIN, BLANK)
    if missing:
        written = keys["train"][is_written]
        blocks = _by_blocks(text, written, missing) if draft.layout == "stream" else None
        places[is_written] = _by_keys(draft, text, written, missing) if blocks is None else blocks
    yield from text.placed([places], TRAIN, draft)


def _key(line: bytes) -> int:
    """The same for texts that differ only in case or spacing, and 0 for a blank one."""
    plain = " ".join(decode(line).text.casefold().split()).encode()
    return int.from_bytes(hashlib.blake2b(plain, digest_size=8).digest()) if plain else 0


def _by_blocks(text: Spool, keys: Hashes, wanted: Sequence[int]) -> Places | None:
    """Hold out runs of lines, less those that occur twice. None if few are left."""
    if len(keys) < MIN_ROWS:
        return None
    stretches, per_stretch = text.block_grid(len(keys))
    by_block = np.full(stretches * per_stretch, TRAIN, np.int8)
    for start in range(0, len(by_block), per_stretch):
        shuffled = sorted(range(start, start + per_stretch), key=short_hash)
        by_block[shuffled[: len(wanted)]] = wanted
    aimed = by_block[np.arange(len(keys)) * len(by_block) // len(keys)]
    _, inverse, copies = np.unique(keys, return_inverse=True, return_counts=True)
    places = np.where(copies[inverse] == 1, aimed, TRAIN)
    if any(3 * np.sum(places == split) <= np.sum(aimed == split) for split in wanted):
        return None
    return places


def _by_keys(draft: Draft, text: Spool, keys: Hashes, wanted: Sequence[int]) -> Places:
    """Hold out one copy of each text with a low key, wherever it stands in the file."""
    distinct, firsts = np.unique(keys, return_index=True)
    if len(distinct) < MIN_ROWS:
        raise InputError(f"{draft.name} has too little text to hold some out.")
    share, splits = text.held_out_share, len(wanted)
    most = max(round(share * len(keys)) * splits, 2000)
    if len(distinct) < most:
        count = max(round(share * len(distinct)), 1) * splits
    else:
        count = max(int(np.sum(distinct[:most] <= int(share * splits * 2**64))), splits)
    places = np.where(np.isin(keys, distinct[:count]), DROPPED, TRAIN)
    places[firsts[:count]] = np.resize(wanted, count)
    return places
