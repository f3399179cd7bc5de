"""A plain reader of ARPA files, and the environment that has KenLM and pyctcdecode."""

from collections import defaultdict
from pathlib import Path

from tests.service.servers import installed


def ctc_python():
    """`.ci/run` builds it, as docs/speech.md does."""
    return installed(str(Path(__file__).parents[2] / "build" / "ctc" / "bin" / "python"))


class Arpa:
    def __init__(self, folder):
        self.text = (folder / "model.arpa").read_text("utf-8")
        header, *sections, end = self.text.split("\n\n")
        self.probs, self.backoffs, self.followers = {}, {}, defaultdict(list)
        for order, section in enumerate(sections, 1):
            title, *lines = section.split("\n")
            assert title == f"\\{order}-grams:"
            assert header.split("\n")[order] == f"ngram {order}={len(lines)}"
            for line in lines:
                prob, phrase, *backoff = line.split("\t")
                gram = tuple(phrase.split(" "))
                assert len(gram) == order and gram not in self.probs
                assert order == 1 or (gram[1:] in self.probs and gram[:-1] in self.probs)
                self.probs[gram] = 10 ** float(prob)
                self.backoffs[gram] = 10 ** float(*backoff)
                self.followers[gram[:-1]].append(gram[-1])
        assert end == "\\end\\\n"
        self.words = set(self.followers[()]) - {"<s>", "</s>", "<unk>"}

    def prob(self, *gram):
        if gram in self.probs:
            return self.probs[gram]
        return self.backoffs.get(gram[:-1], 1) * self.prob(*gram[1:])

    def line_probs(self, words):
        line = ["<s>", *(word if word in self.words else "<unk>" for word in words), "</s>"]
        return [self.prob(*line[: stop + 1]) for stop in range(1, len(line))]

    def worst_total(self):
        """How far from one the probabilities after any context sum."""
        totals = {(): sum(self.prob(word) for word in self.followers[()])}
        for context in self.probs:
            own, shorter = self.followers[context], context[1:]
            rest = totals[shorter] - sum(self.prob(*shorter, word) for word in own)
            listed = sum(self.prob(*context, word) for word in own)
            totals[context] = listed + self.backoffs[context] * rest
        return max(abs(total - 1) for total in totals.values())
