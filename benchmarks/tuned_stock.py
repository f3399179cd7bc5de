"""The stock fine-tune under Ray Tune, with `OptunaSearch` and ASHA.

    python -m benchmarks.tuned_stock --seconds 300

It searches the learning rate, the dropout and how many blocks are frozen, starting from the stock
loop's own settings. A full trial takes a third of the time, and ASHA may end it after a quarter or
a half of that. Starting Ray and scoring the best weights in full are free.
"""

import json
import shutil
import sys
from contextlib import ExitStack

import torch
from safetensors.torch import load_model, save_model

from benchmarks import stock
from cas_workers.executors.cluster import start_local_ray
from cas_workers.executors.interface import scratch_folder

STAGES = 4
SAMPLE_TOKENS = 4000


def sample_of(sequences):
    if len(sequences) == 1:
        return [sequences[0][: SAMPLE_TOKENS + 1]]
    return sequences[:: max(1, sum(map(len, sequences)) // SAMPLE_TOKENS)]


def trial(config, options, text, sample, folder):
    from ray import tune

    torch.manual_seed(options.seed)
    dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), config["drop"])
    model, _ = stock.load(options.base, **dropout)
    model.bert.encoder.layer[: config["frozen"]].requires_grad_(False)
    for tokens in stock.train(model, text, options.seconds / 3, config["rate"], STAGES):
        weights = folder / f"{tune.get_context().get_trial_id()}-{tokens}.safetensors"
        save_model(model, str(weights))
        nats = sum(stock.total_nats(model, ids) for ids in sample)
        tune.report({"nats": nats, "weights": str(weights)})


def search(options, depth, **inputs):
    """How many trials were started, and the best report of any."""
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    usual = {"rate": 2e-3, "drop": 0.1, "frozen": 0}
    analysis = tune.run(
        tune.with_parameters(trial, options=options, **inputs),
        config={
            "rate": tune.loguniform(5e-4, 5e-3),
            "drop": tune.uniform(0, 0.3),
            "frozen": tune.randint(0, depth),
        },
        metric="nats",
        mode="min",
        search_alg=OptunaSearch(points_to_evaluate=[usual], seed=options.seed),
        scheduler=ASHAScheduler(max_t=STAGES, reduction_factor=2),
        num_samples=-1,
        time_budget_s=options.seconds,
        resources_per_trial={"cpu": torch.get_num_threads()},
        max_concurrent_trials=1,
        reuse_actors=True,
        storage_path=str(inputs["folder"]),
        callbacks=[reports := recorder(tune)],
        verbose=0,
    )
    return len(analysis.trials), min(reports.seen, key=lambda report: report["nats"])


def recorder(tune):
    class Recorder(tune.Callback):
        def __init__(self):
            self.seen = []

        def on_trial_result(self, iteration, trials, trial, result, **info):
            self.seen.append(dict(result))

    return Recorder()


def main():
    options = stock.make_parser(__doc__).parse_args()
    corpus = stock.open_data(options.data)
    model, tokenizer = stock.load(options.base)
    (text, _), valid = (stock.read(tokenizer, corpus, split) for split in ("train", "valid"))
    with ExitStack() as stack:
        folder = scratch_folder(shared=False)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        start_local_ray(torch.get_num_threads(), 0, folder)
        stack.callback(sys.modules["ray"].shutdown)
        inputs = {"text": text, "sample": sample_of(valid[0]), "folder": folder}
        count, best = search(options, model.config.num_hidden_layers, **inputs)
        load_model(model, best["weights"])
    found = {"trials": count, "best": best["config"], "valid": stock.figures(model, *valid)}
    print(json.dumps(vars(options) | found))


if __name__ == "__main__":
    main()
