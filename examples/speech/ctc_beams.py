"""pyctcdecode's n-best lists. `wav2vec2.py` runs this in an environment with NumPy 1.

Each line of input is a request in JSON, and is answered by a line with a list for each utterance.
"""

import json
import sys
from functools import cache

import numpy as np
from pyctcdecode import build_ctcdecoder

BEAMS, MARGIN_NATS = 100, 20
"""Twice the usual margin behind the best beam keeps more for rescoring to choose from."""


@cache
def decoder(labels, arpa):
    return build_ctcdecoder(list(labels), arpa)


def n_best(logits, labels, arpa, **weights):
    own = decoder(tuple(labels), arpa)
    own.reset_params(**weights)
    for utterance in np.load(logits).values():
        beams = own.decode_beams(utterance, beam_width=BEAMS, beam_prune_logp=-MARGIN_NATS)
        # The last value is the score with the n-gram model's.
        yield [{"text": beam[0], "score": float(beam[-1])} for beam in beams]


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(list(n_best(**json.loads(line)))), flush=True)
