"""Two data-parallel workers against one, for the same steps.

python -m benchmarks.data_parallel [--steps 400] [--seeds 0 1 2]
"""

import argparse
import json
import tempfile

from benchmarks import commands


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    same = ["--base", "bert-tiny", "--budget", "20min", "--steps", options.steps, "--device", "cpu"]
    same += ["--rnn", "lstm:128@2", "--dropout", 0.1, "--blend", "none"]
    for seed in options.seeds:
        for workers in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                own = ["--seed", seed, "--workers", workers, "--out", f"{folder}/model"]
                model = commands.run("train", *same, *own)
            figures = {
                "valid": round(model["valid"]["word_perplexity"], 2),
                "tokens": model["tokens_trained"],
                "seconds": round(model["budget"]["spent_seconds"]),
            }
            print(json.dumps({"seed": seed, "workers": workers} | figures), flush=True)


if __name__ == "__main__":
    main()
