"""Every job through every interface, on one core, each beside its fastest peer.

    pip install ctranslate2
    python -m benchmarks jobs [--bases bert-tiny distilgpt2] [--jobs score] [--interfaces python]

CAS and its peer take turns with the same untuned base in int8, and CAS has no blend. The peer is
the fastest of those in `peers.py`, in the first turn. A command is set beside a fresh process of
the peer, so both pay for starting. All else is set beside a call to a loaded peer, after a call to
each that is not counted. The texts are LibriSpeech's hypotheses and LibriTTS's novels.

    job       small                 large
    train     4 steps               40 steps
    score     one line of 10 words  144 unrelated lines
    rescore   one 10-best list      48 of them
    filter    10 lines              500 lines
    complete  a key, after 2 words  a key, after 150 words
    generate  10 tokens             100 tokens
    export    checked on 20 lines   checked on 500

REST has no route to rescore or filter. Its training is a search with `--strategy start`. ONNX
cannot train, and its export is `cas.export` with `format="onnx"`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import cache, cached_property, partial
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

import cas
from benchmarks import commands, peers
from benchmarks.corpora import hypotheses, lines_of
from benchmarks.peers import OFFERS, WEIGHT
from cas.controller.policy import POLICY
from cas.exporting.folder import save_export
from cas.inference.opening import open_model
from cas.model.model import LanguageModel, Loaded
from cas.model.precision import set_precision
from cas.pretrained.hub import locate
from tests.service.servers import as_command, path, until

JOBS = ("train", "score", "rescore", "filter", "complete", "generate", "export")
QUICK_TURNS = 19
PROMPT, TYPED = "The history of the", " remembered everything that happened"


class Subject:
    """A base, and what is made of it once for all the jobs. Nothing is made until it is needed."""

    def __init__(self, base, scratch, stack):
        self.base, self.scratch, self.stack, self._numbers = base, scratch, stack, count()
        self.source = str(locate(base).folder)

    def fresh(self):
        return str(self.scratch / f"made-{next(self._numbers)}")

    def written(self, lines, name=None):
        (file := Path(name or f"{self.fresh()}.txt")).parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{line}\n" for line in lines))
        return str(file)

    @cached_property
    def folder(self):
        """An int8 export of the base's own weights. `cas export` would want them trained."""
        model, lexicon = (loaded := open_model(self.base, "cpu")).model, loaded.lexicon
        kept = {"kept": torch.arange(model.spec.vocabulary_size)}
        set_precision(model := LanguageModel(model.spec, model.state_dict(), kept), "int8")
        Path(folder := self.fresh()).mkdir()
        save_export(Path(folder), Loaded(model, lexicon))
        return folder

    @cached_property
    def model(self):
        return cas.load(self.folder, device="cpu")

    @cached_property
    def study(self):
        """One to export."""
        name = Path(out := self.fresh()).name
        cas.train(self.base, "1h", out, data=self.corpus(200), steps=1, blend="none", study=name)
        return name

    def corpus(self, lines, valid=20):
        """Split already, so that the peer reads the same."""
        folder, every = self.fresh(), lines_of("libritts")
        parts = {"train": every[20 : 20 + lines], "valid": every[-valid:], "test": every[:20]}
        for split, own in parts.items():
            self.written(own, f"{folder}/{split}.txt")
        return folder

    def given(self, job, large, turn):
        """The job's input. `large` multiplies the large one, and is 0 for the small."""
        lists, size = hypotheses("dev_other"), partial(_size, large)
        firsts = [each["hyps"][0]["text"] for each in lists]
        match job:
            case "train":
                return {"data": self.corpus(2000), "steps": POLICY.final_multiple * size(1, 10)}
            case "score" if not large:
                return {"texts": [" ".join(firsts[turn].split()[:10])]}
            case "score" | "filter":
                return {"texts": _spread(firsts, size(10, 144 if job == "score" else 500))}
            case "rescore":
                return {"lists": _spread(lists, size(1, 48))}
            case "complete":
                words = " ".join(firsts).split()[: size(2, 150)]
                return {"context": " ".join(words), "typed": TYPED[: 2 + turn]}
            case "generate":  # The peer must write as many, even if CAS ends early.
                text = self.model.generate(PROMPT, max_tokens=size(10, 100), temperature=0)
                encode = self.model._loaded.lexicon.tokenizer.encode
                written = len(encode(text)) - len(encode(PROMPT))
                return {"text": PROMPT, "tokens": min(max(written, 1), size(10, 100))}
        return {"data": self.corpus(200, valid=size(20, 500))}

    def peers(self, job, interface):
        """The ways to make each, which can be sent to another process."""
        is_decoder = self.model._loaded.model.backbone.is_decoder
        if job == "export" and interface == "onnx":
            return {"torch.onnx": ("OnnxMaker", self.source)}
        if job in ("train", "export"):
            name = "CTranslate2" if is_decoder and job == "export" else "transformers"
            return {name: ("Maker", self.source, is_decoder)}
        if is_decoder:
            ways = {n: ("CTranslate2", self.source, self.converted, n) for n in (64, 128, 512)}
            return {f"CTranslate2, batches of {n}": way for n, way in ways.items()}
        kinds = "int8", "bfloat16", "float32"
        return {f"transformers, {kind}": ("Transformers", self.source, kind) for kind in kinds}

    @cached_property
    def converted(self):
        return peers.Maker(self.source, True).export(None, self.fresh())


def _size(large, small, usual):
    return max(1, round(large * usual)) if large else small


def _spread(items, wanted):
    return [items[index * len(items) // wanted] for index in range(wanted)]


def _tokens(status):
    return sum(trial["tokens"] for trial in status["trials"])


class Python:
    """Each method does a job. `train` returns its study's name."""

    def __init__(self, subject):
        self.subject = subject

    def train(self, data, steps):
        name = Path(out := self.subject.fresh()).name
        cas.train(self.subject.base, "1h", out, data=data, steps=steps, blend="none", study=name)
        return name

    def score(self, texts):
        self.subject.model.score(texts)

    def rescore(self, lists):
        self.subject.model.rescore(lists, weight=WEIGHT)

    def filter(self, texts):
        self.subject.model.filter(texts, keep="50%")

    def complete(self, context, typed):
        self.subject.model.complete(context + typed, OFFERS)

    def generate(self, text, tokens):
        self.subject.model.generate(text, max_tokens=tokens, temperature=0)

    def export(self, data, **options):
        cas.export(self.subject.study, self.subject.fresh(), precision="int8", data=data, **options)


class Command:
    def __init__(self, subject):
        self.subject = subject

    def _run(self, *arguments):
        done = subprocess.run(commands.command(*arguments), capture_output=True, text=True)
        assert not done.returncode, done.stderr

    def train(self, data, steps):
        name = Path(out := self.subject.fresh()).name
        flags = "--base", self.subject.base, "--data", data, "--steps", steps, "--blend", "none"
        self._run("train", *flags, "--budget", "1h", "--study", name, "--out", out)
        return name

    def score(self, texts):
        self._run("score", self.subject.folder, self.subject.written(texts))

    def rescore(self, lists):
        file = self.subject.written(map(json.dumps, lists))
        self._run("rescore", self.subject.folder, file, "--weight", WEIGHT)

    def filter(self, texts):
        self._run("filter", self.subject.folder, self.subject.written(texts), "--keep", "50%")

    def complete(self, context, typed):
        self._run("complete", self.subject.folder, context + typed, "--count", OFFERS)

    def generate(self, text, tokens):
        self._run("generate", self.subject.folder, text, "--max-tokens", tokens, "--temperature", 0)

    def export(self, data):
        flags = "--precision", "int8", "--data", data
        self._run("export", self.subject.study, self.subject.fresh(), *flags)


class Rest:
    def __init__(self, subject):
        self.subject = subject

    @cached_property
    def _client(self):
        flags = "--model", self.subject.folder, "--data-root", self.subject.scratch
        return self.subject.stack.enter_context(as_command(*flags))

    def _post(self, route, **body):
        answer = self._client.post(f"/api/v1/{route}", json=body)
        assert answer.is_success, answer.text

    def train(self, data, steps):
        name, base = Path(self.subject.fresh()).name, self.subject.base
        steps //= POLICY.final_multiple  # A search's winner gets so many times its `steps`.
        options = {"steps": steps, "blend": "none", "strategy": "start", "teacher": "none"}
        self._post("studies", study=name, base=base, data=[data], budget="1h", **options)
        until(lambda: self._client.get(path(name)).json()["state"] in ("finished", "failed"), 3600)
        return name

    def score(self, texts):
        self._post("score", texts=texts)

    def complete(self, context, typed):
        self._post("complete", text=context + typed, count=OFFERS)

    def generate(self, text, tokens):
        self._post("generate", text=text, max_tokens=tokens, temperature=0)

    def export(self, data):
        """It is checked on the study's validation split, whatever the size."""
        route = path(self.subject.study, "export")
        self._client.get(route, params={"precision": "int8"}).raise_for_status()


class Onnx(peers.Scorer):
    """An export in ONNX Runtime, driven as docs/shipping.md shows."""

    def __init__(self, subject):
        self.subject, self._read = subject, {}
        self.export = partial(Python(subject).export, format="onnx")

    @cached_property
    def _parts(self):
        import onnxruntime
        from tokenizers import Tokenizer

        cas.export(self.subject.folder, out := self.subject.fresh(), format="onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        opened = (
            onnxruntime.InferenceSession(f"{out}/{n}.onnx", options) for n in ("model", "step")
        )
        return Tokenizer.from_file(f"{out}/tokenizer.json"), *opened

    def score(self, texts):
        tokenizer, whole, _ = self._parts

        def picked(rows):
            (log_probs,) = whole.run(None, {"input_ids": (ids := np.array(rows))[:, :-1]})
            return np.take_along_axis(log_probs, ids[:, 1:, None], 2)[..., 0]

        rows = [[*each.ids, each.ids[0]] for each in tokenizer.encode_batch(texts)]
        return peers.in_batches(rows, 128, picked)

    def _step(self, ids, state=None):
        inputs = self._parts[2].get_inputs()
        empty = (np.zeros((1, 0, each.shape[2]), np.float32) for each in inputs[2:])
        values = np.array(ids), *(state or [np.zeros((1, 0), np.int64), *empty])
        given = {each.name: value for each, value in zip(inputs, values, strict=True)}
        log_probs, *state = self._parts[2].run(None, given)
        return log_probs, state

    def complete(self, context, typed):
        """Two tokens deep, as the peer's. The context's state is kept between calls."""
        encode = self._parts[0].encode
        if context not in self._read:
            self._read[context] = self._step([encode(context).ids])[1]
        log_probs, state = self._step([encode(typed).ids[1:]], self._read[context])
        best = log_probs[0].argpartition(-OFFERS)[-OFFERS:, None]
        self._step(best, [each.repeat(OFFERS, 0) for each in state])

    def generate(self, text, tokens):
        new, state = [self._parts[0].encode(text).ids], None
        for _ in range(tokens):
            log_probs, state = self._step(new, state)
            new = log_probs.argmax(1, keepdims=True)


INTERFACES = {"cli": Command, "python": Python, "rest": Rest, "onnx": Onnx}


def children_seconds():
    """The CPU time of all that this process has started."""
    running = psutil.Process().children(recursive=True)
    return sum(os.times()[2:4]) + sum(sum(each.cpu_times()[:4]) for each in running)


@cache
def peer_call(way, job, is_command):
    if not is_command:
        return getattr(getattr(peers, way[0])(*way[1:]), job)
    script = [sys.executable, "-W", "ignore", "-c", "from benchmarks.peers import *; as_script()"]
    return lambda **given: subprocess.run(
        script, input=json.dumps([way, job, given]), text=True, check=True
    )


def timed(call, given, cpu):
    clock, children = (time.process_time, children_seconds) if cpu else (time.perf_counter, float)
    others, began = children(), clock()
    result = call(**given)
    return clock() - began + children() - others, result


def one_turn(subject, interfaces, rivals, job, given, cpu):
    """Each interface's seconds, its fastest rival, and that one's seconds."""

    @cache  # The interfaces share their rivals.
    def theirs(way, is_command, tokens):
        call = peer_call(way, job, is_command)
        return timed(call, given | ({"tokens": tokens} if tokens else {}), cpu)[0]

    for name, ways in rivals.items():
        ours, study = timed(getattr(interfaces[name], job), given, cpu)
        tokens = job == "train" and _tokens(cas.status(study))
        seconds = {peer: theirs(way, name == "cli", tokens) for peer, way in ways.items()}
        yield name, ours, (peer := min(seconds, key=seconds.get)), seconds[peer]


def compare(subject, interfaces, job, options):
    """Prints the job's rows of the table."""
    every = {name: subject.peers(job, name) for name in interfaces}
    loaded = {name: ways for name, ways in every.items() if name != "cli"} or every
    turn = partial(one_turn, subject, interfaces, job=job, cpu=options.cpu)
    list(turn(loaded, given=subject.given(job, 0, 0)))
    for large in options.sizes:
        rivals, times = dict(every), {name: [] for name in every}
        for number in range(1, max(options.turns, QUICK_TURNS) + 1):
            given = subject.given(job, large, number) if rivals else None
            for name, ours, peer, theirs in list(turn(rivals, given=given)):
                times[name].append((ours, theirs, peer))
                rivals[name] = {peer: rivals[name][peer]}
                if number >= options.turns and sum(a + b for a, b, _ in times[name]) > 1:
                    del rivals[name]
        for name, turns in times.items():
            own, other, (peer, *_) = zip(*turns, strict=True)
            ratios = np.divide(other, own)
            size, spread = "large" if large else "small", f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells = subject.base, job, size, name, f"{median(own):.3g}", peer
            result = f"{median(other):.3g} | **{median(ratios):.2f}** ({spread})"
            print(f"| {' | '.join(cells)} | {result} |", flush=True)
    peer_call.cache_clear()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bases", nargs="+", default=["bert-tiny", "distilgpt2"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=[*INTERFACES])
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=float,
        default=[0, 1],
        help="0 is the small input, 1 the large, and 10 ten times that",
    )
    parser.add_argument(
        "--turns", type=int, default=3, help=f"the least; a quick job takes up to {QUICK_TURNS}"
    )
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, on a busy machine")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    if not options.cpu:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print("| Base | Job | Input | Through | Seconds | Peer | Its seconds | Times as fast |")
    print("|---" * 8 + "|")
    for base in options.bases:
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            os.environ["CAS_HOME"] = str(scratch / "home")
            subject = Subject(base, scratch, stack)
            made = {name: INTERFACES[name](subject) for name in options.interfaces}
            for job in options.jobs:
                if able := {name: each for name, each in made.items() if hasattr(each, job)}:
                    compare(subject, able, job, options)


if __name__ == "__main__":
    main()
