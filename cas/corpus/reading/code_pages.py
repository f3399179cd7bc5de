"""Telling legacy code pages apart."""

import re

WESTERN = "cp1252"
# Rarer code pages fit almost any bytes, and would win by chance.
_OTHERS = [
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("iso8859_2", "koi8_r", "cp866", "cp850", "mac_roman"),
    *("cp932", "euc_jp", "gb18030", "big5", "cp949"),
]
# What Western text does not do: runs of accents, signs inside words, accented capitals after
# small letters, and the bytes that Windows-1252 leaves undefined.
_ODD = re.compile(
    r"[¡-ÿŒœŠšŽžŸƒ]{4,}|[a-z][¡-¬¯-³µ¶¸¹¼-¿×÷ƒˆ˜†‡‰‚„‹›]+[a-z]|[a-z][À-ÞŒŠŽŸ]+|\ufffd"
)


def likeliest_code_page(sample: bytes, *, cut_short: bool) -> str:
    """Windows-1252, unless the sample reads badly in it and well in another code page."""
    from charset_normalizer import from_bytes

    # A sample that was cut short may end in the middle of a character.
    samples = [sample, sample[:-1]] if cut_short else [sample]
    matches = [m for each in samples for m in from_bytes(each, cp_isolation=_OTHERS, threshold=0.1)]
    western = sample.decode(WESTERN, "replace")
    best = min(matches, default=None)
    if best is None or str(best) == western:
        return WESTERN
    if _reads_badly(western):
        return best.encoding
    as_western = from_bytes(sample, cp_isolation=[WESTERN], threshold=1.0).best()
    reads_better = as_western is not None and best.coherence > as_western.coherence + 0.1
    return best.encoding if reads_better and len(sample) > 500 else WESTERN


def _reads_badly(text: str) -> bool:
    odd = sum(len(run) for run in _ODD.findall(text))
    return odd >= 3 and odd > 0.1 * (len(text) - len(text.encode("ascii", "ignore")))
