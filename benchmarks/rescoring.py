"""Word errors on LibriSpeech's `dev_other`, before and after rescoring with an untuned base.

    python -m benchmarks rescoring [--base distilgpt2] [--every 1]

The model is in int8, and the weights are tuned on every fifth list of `dev_clean`.
"""

import argparse

import cas
from benchmarks.corpora import hypotheses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="distilgpt2")
    parser.add_argument("--every", type=int, default=1, help="take only every so many lists")
    options = parser.parse_args()
    lists, others = (hypotheses(split)[:: options.every] for split in ("dev_other", "dev_clean"))
    result = cas.load(options.base, precision="int8").rescore(lists, tune_on=others[::5])
    keys = "lists", "wer_before", "wer_after", "wer_oracle", "wer_gain_interval"
    print({key: result[key] for key in keys})


if __name__ == "__main__":
    main()
