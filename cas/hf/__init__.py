"""Importing this lets transformers' Auto classes and pipelines load an exported folder."""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cas.hf.model import CasConfig, CasForCausalLM
from cas.hf.tokenizer import CasTokenizer

__all__: list[str] = []

AutoConfig.register(CasConfig.model_type, CasConfig)
AutoModelForCausalLM.register(CasConfig, CasForCausalLM)
AutoTokenizer.register(CasConfig, CasTokenizer)
