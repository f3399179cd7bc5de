"""The paper's ablation: what is frozen and where the LSTM sits, under both readouts.

    python -m benchmarks.ablation --budget 90s

Each row is one `cas train` with the same budget, and gives perplexity per word and per piece on
the whole validation split. The subset is the lower half of the blocks. The LSTMs are as wide as the
base.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.commands import in_full, run
from cas.model.backbones import empty_backbone
from cas.pretrained.hub import locate, read_json


def variants(base):
    backbone = empty_backbone(read_json(locate(base).folder / "config.json"))
    depth, lstm = len(backbone.blocks), f"lstm:{backbone.width}"
    return {
        "none frozen, no LSTM": [],
        "subset frozen": ["--freeze", f"0-{max(0, depth // 2 - 1)}"],
        "all frozen": ["--freeze", f"embeddings,0-{depth - 1}"],
        "LSTM first": ["--rnn", f"{lstm}@0"],
        "LSTM last": ["--rnn", f"{lstm}@{depth}"],
        "all frozen, LSTM last": [
            "--freeze",
            f"embeddings,0-{depth - 1}",
            "--rnn",
            f"{lstm}@{depth}",
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="bert-tiny")
    parser.add_argument("--data", default="ptb")
    parser.add_argument("--budget", default="90s", help="for each row")
    options = parser.parse_args()
    shared = [f"--{name}={value}" for name, value in vars(options).items()]
    for name, flags in variants(options.base).items():
        for readout in ("shift", "query"):
            with tempfile.TemporaryDirectory() as folder:
                out = Path(folder, "model")
                valid = run("train", *shared, *flags, "--readout", readout, "--out", out)["valid"]
                valid = in_full(valid, out, options.data, "valid")
            figures = {key: valid[key] for key in ("word_perplexity", "token_perplexity", "words")}
            print(json.dumps({"variant": name, "readout": readout} | figures), flush=True)


if __name__ == "__main__":
    main()
