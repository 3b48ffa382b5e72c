"""Tiny stand-ins for the models that the manual names, so that its code needs no network."""

import string
from importlib.resources import files

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def save_stand_ins(folder):
    """Save each under its Hub name. From that folder, transformers finds them by those names."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 260}
    llama = transformers.LlamaConfig(intermediate_size=8, **sizes)
    t5 = transformers.T5Config(d_ff=8, d_kv=4, decoder_start_token_id=0, **sizes)
    bert = transformers.DistilBertConfig(hidden_dim=8, **sizes)
    stand_ins = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": [
            _chat_tokenizer("smollm2"),
            transformers.LlamaForCausalLM(llama),
        ],
        "Qwen/Qwen2.5-0.5B-Instruct": [_chat_tokenizer("qwen2_5")],
        "google-t5/t5-small": [_t5_tokenizer(), transformers.T5ForConditionalGeneration(t5)],
        "distilbert/distilbert-base-uncased": [
            _bert_tokenizer(),
            transformers.DistilBertModel(bert),
        ],
    }
    for name, parts in stand_ins.items():
        for part in parts:
            part.save_pretrained(folder / name)


def _chat_tokenizer(template):
    """One token for each byte, with the real model's chat template, which trl ships."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE(_numbered(alphabet), []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=(files("trl") / "chat_templates" / f"{template}.jinja").read_text(),
    )


def _t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def _bert_tokenizer():
    letters = string.ascii_lowercase + string.digits
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = [*special, *letters, *(f"##{letter}" for letter in letters)]
    return transformers.DistilBertTokenizer(vocab=_numbered(vocabulary))


def _numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}
