"""Small tokenizers that are built like those of today's open models."""

import inspect
import textwrap

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FAMILIES = "gpt2", "llama3", "qwen"
START, END = "<|start|>", "<|end|>"
TEXT = inspect.getsource(textwrap) + "Straße café 1234567 Привет 你好，世界 🙂\n" * 20  # noqa: RUF001


def train(family):
    tokenizer = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family == "gpt2")
    tokenizer.pre_tokenizer = to_bytes
    if family != "gpt2":
        pattern = Regex(_SPLIT % ("{1,3}" if family == "llama3" else ""))
        split = pre_tokenizers.Split(pattern, "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    if family == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens([START, END])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    if family == "llama3":
        start = [(START, tokenizer.token_to_id(START))]
        template = processors.TemplateProcessing(f"{START} $A", special_tokens=start)
        tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, template])
    return tokenizer
