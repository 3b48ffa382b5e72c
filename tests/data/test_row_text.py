"""A row as people read it: its start, and its whole text with the labelled parts."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.data.served import rows_of

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"


def test_a_preview_that_is_cut_says_so_and_ends_with_a_whole_character(bench):
    path = bench.write("a.jsonl", [{"text": "é" * 150}])
    samples, _ = bench.pack(path, seq_len=301, tokenizer="bytes")
    assert samples.preview(0) == "é" * 100 + "…"


def test_each_answer_of_a_long_chat_is_placed_though_ids_decode_by_their_context(bench):
    pieces = [*"▁<>abcdefghijklmnopqrstuvwxyz", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    spaces = decoders.Replace("▁", " ")
    tokenizer.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(["</s>"])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    bench.write("model/tokenizer.json", tokenizer.to_str())
    bench.write("model/tokenizer_config.json", json.dumps(config | {"chat_template": TEMPLATE}))
    answers = [f"{'😀' * (n % 5)}a 你好 b{'é' * (n % 3)}" for n in range(200)]
    chat = [{"role": role, "content": text} for text in answers for role in ("user", "assistant")]
    source = {"path": bench.write("a.jsonl", [{"chat": chat}]), "messages": "chat"}
    samples, _ = bench.open(source, mode="pad", seq_len=20_000, tokenizer="model")
    text, labelled = samples.text_of(rows_of(samples).segments)
    assert [text[start:stop] for start, stop in labelled] == [f"{each}</s>" for each in answers]
