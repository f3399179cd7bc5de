"""Made-up sentences that are alike only where a test makes them so."""

import random

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]


def prose(count, seed=0, words=(7, 14)):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(*words))) for _ in range(count)]
