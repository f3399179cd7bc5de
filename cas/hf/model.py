"""An exported model behind transformers' interface for causal language models."""

import math
import os
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from cas.errors import InputError
from cas.exporting.folder import export_config, load_export, save_export, spec_without_paths
from cas.hf.tokenizer import Folder, made_folder
from cas.model.cursor import Cursor
from cas.model.devices import choose_device
from cas.model.model import LanguageModel, Loaded
from cas.pretrained.hub import MODEL_TYPE

_NEVER_NATS = 1e4
_NO_IDS = torch.zeros(1, 0, dtype=torch.long)
_FULL_PRECISION = (None, "auto", "float32", torch.float32)
_REFUSED = ("output_hidden_states", "output_attentions", "inputs_embeds")


class CursorCache:
    """What `generate` carries: one cursor for the batch, or after any padding one for each row."""

    is_compileable = False

    def __init__(self, model: LanguageModel, batch: int) -> None:
        self._cursors, self._length = [Cursor.fresh(model, batch)], 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if len(self._cursors) == 1:
            self._cursors = [self._cursors[0].select(beam_idx)]
        else:
            self._cursors = [self._cursors[row] for row in beam_idx.tolist()]

    def read(self, ids: Tensor, real: Tensor, last: int) -> Tensor:
        """Log-probabilities [batch, tokens, vocabulary] after the `last` of `ids`, or all for 0.

        Tokens that are not `real` are passed over, and are followed by a uniform distribution.
        A text that opens with two marks, as lm-eval makes it, is read as if it had one.
        """
        end, is_fresh = self._cursors[0].model.spec.conventions.end_id, not self._length
        self._length += ids.shape[1]
        if not is_fresh or ids.shape[1] < 3:
            return self._read(ids, real, last)
        doubled, real = ((ids[:, :2] == end) & real[:, :2]).all(1), real.clone()
        real[doubled, 0] = False
        log_probs = self._read(ids, real, last)
        if log_probs.shape[1] == ids.shape[1]:
            log_probs[doubled, 0] = -_NEVER_NATS
            log_probs[doubled, 0, end] = 0
        return log_probs

    def _read(self, ids: Tensor, real: Tensor, last: int) -> Tensor:
        if len(self._cursors) == 1:
            if real.all():
                features, self._cursors[0] = self._cursors[0].read(ids)
                return self._cursors[0].log_probs(features[:, -last:])
            self._cursors = list(map(self._cursors[0].select, torch.arange(len(ids))[:, None]))
        size, wanted = self._cursors[0].model.spec.vocabulary_size, real[:, -last:]
        log_probs = torch.full((*wanted.shape, size), -math.log(size), device=ids.device)
        for row, cursor in enumerate(self._cursors):
            if real[row].any():
                features, self._cursors[row] = cursor.read(ids[row, real[row]][None])
                if count := int(wanted[row].sum()):
                    own = self._cursors[row].log_probs(features[:, -count:])
                    log_probs[row, wanted[row]] = own[0]
        return log_probs


class CasConfig(PreTrainedConfig):  # type: ignore[misc]
    model_type = MODEL_TYPE


class CasForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """For inference. Inputs may be of any length, and the logits are log-probabilities."""

    config_class = CasConfig
    _is_stateful = True  # RNN state cannot be wound back, as assisted decoding needs.

    def __init__(self, loaded: Loaded) -> None:
        spec = loaded.model.spec = spec_without_paths(loaded.model.spec)
        marks = {f"{kind}_token_id": spec.conventions.end_id for kind in ("bos", "eos", "pad")}
        # With the export's own keys, so that saving the configuration by itself does no harm.
        config = CasConfig(vocab_size=spec.vocabulary_size, **marks, **export_config(loaded))
        super().__init__(config)
        self._loaded, self.model = loaded, loaded.model
        self.eval()

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **options: Any) -> Self:
        """Of the usual options, only a `device_map` that names one device has any effect."""
        if (dtype := options.get("dtype", options.get("torch_dtype"))) not in _FULL_PRECISION:
            raise InputError(f"A CAS model runs in float32, not {dtype}: leave out dtype.")
        model = cls(load_export(Path(folder), _one_device(options.get("device_map"))))
        model.config.name_or_path = model.name_or_path = os.fspath(folder)
        return model

    def save_pretrained(self, folder: Folder = None, **options: Any) -> None:
        save_export(made_folder(folder, options), self._loaded)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor = _NO_IDS,
        attention_mask: Tensor | None = None,
        cache: CursorCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> Any:
        """`attention_mask` may also cover the tokens that `cache` has read."""
        for name in _REFUSED:
            if options.get(name) is not None and options[name] is not False:
                raise InputError(f"A CAS model cannot honour {name}: leave it out.")
        cache = cache or options.get("past_key_values") or CursorCache(self.model, len(input_ids))
        if not isinstance(cache, CursorCache):
            raise InputError("A CAS model takes only a cache that it has returned itself.")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        logits = cache.read(input_ids, mask[:, -input_ids.shape[1] :].bool(), logits_to_keep)
        loss = None if labels is None else F.nll_loss(logits[:, :-1].mT, labels[:, 1:])
        kept = None if use_cache is False else cache
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=kept)
        return output.to_tuple() if options.get("return_dict") is False else output


def _one_device(device_map: Any) -> str:
    if device_map is None:
        return "cpu"
    devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(devices) != 1:
        raise InputError("A CAS model runs on one device: name only one in device_map.")
    (device,) = devices
    return choose_device("auto") if device == "auto" else str(torch.device(device))
