"""Word error rates of Whisper's beam search, without and with a CAS model."""

import time

import numpy as np
import recordings
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration, logging

import cas
from cas.speech import WhisperFusion

BEAMS, WEIGHTS = 5, [0, 0.1, 0.15, 0.2, 0.3]


def parser():
    own = recordings.parser(__doc__)
    own.add_argument("--recogniser", default="openai/whisper-tiny")
    own.add_argument("--language", default="en")
    own.add_argument("--weights", type=float, nargs="+", default=WEIGHTS, help="one skips tuning")
    own.add_argument("--dtype", default="float32", help="Whisper's")
    return own


class Recogniser:
    def __init__(self, asked):
        self.processor = AutoProcessor.from_pretrained(asked.recogniser)
        self.whisper = WhisperForConditionalGeneration.from_pretrained(
            asked.recogniser, dtype=asked.dtype
        )
        self.model = cas.load(recordings.trained(asked), precision="int8")
        # By default transformers ranks by the mean over tokens, which favours invented words.
        self.options = {"num_beams": BEAMS, "length_penalty": 0.0}
        if getattr(self.whisper.generation_config, "is_multilingual", False):
            self.options["language"] = asked.language
        # Whisper's own rules for English make "3" and "three" alike.
        tokenizer = self.processor.tokenizer
        self.normalise = tokenizer.normalize if asked.language == "en" else recordings.plain

    @torch.no_grad()
    def errors(self, folder, weights):
        """For each weight: each utterance's errors, and the CPU seconds, the encoder's included."""
        fusions = [WhisperFusion(self.model, self.processor.tokenizer, each) for each in weights]
        spoken, heard = recordings.references(folder), [[] for _ in weights]
        seconds = np.zeros(len(weights))
        for key in spoken:
            samples, began = recordings.audio(folder, key), time.process_time()
            if (length := len(samples) / recordings.RATE) > 30:
                raise SystemExit(f"{key} is longer than 30 seconds. Cut it into utterances.")
            inputs = self.processor(samples, sampling_rate=recordings.RATE, return_tensors="pt")
            encoded = self.whisper.get_encoder()(inputs.input_features.to(self.whisper.dtype))
            seconds += time.process_time() - began
            for number, fusion in enumerate(fusions):
                began = time.process_time()
                (ids,) = self.whisper.generate(
                    encoder_outputs=type(encoded)(**encoded),  # Beam search changes it.
                    logits_processor=[fusion],
                    max_new_tokens=10 + int(6 * length),  # A loop would drown all other errors.
                    **self.options,
                )
                seconds[number] += time.process_time() - began
                text = self.processor.decode(ids, skip_special_tokens=True)
                heard[number].append(self.normalise(text))
        said = [self.normalise(text) for text in spoken.values()]
        return [recordings.errors(said, texts) for texts in heard], seconds


def main(asked):
    logging.set_verbosity_error()
    recogniser, weight = Recogniser(asked), asked.weights[0]
    if len(asked.weights) > 1:
        tried, _ = recogniser.errors(asked.tune, asked.weights)
        rates = {w: np.divide(*each.sum(0)) for w, each in zip(asked.weights, tried, strict=True)}
        print("On tune:", ", ".join(f"{rate:.2%} at {w}" for w, rate in rates.items()), flush=True)
        weight = min(rates, key=rates.get)
    (alone, fused), seconds = recogniser.errors(asked.test, [0, weight])
    recordings.report({"Whisper": alone, f"Fusion at {weight}": fused}, "Whisper")
    print(f"Fusion takes {seconds[1] / seconds[0]:.2f} times the CPU time of {seconds[0]:.0f} s")


if __name__ == "__main__":
    main(parser().parse_args())
