"""The memory that docs/docker.md says is enough, as a container's limit with no swap."""

import yaml
from transformers import AutoTokenizer

from benchmarks.prepare import GPT2, write_text
from tests.containers.stack import inspect

PREPARING, SERVING = "768m", "256m"


def test_a_server_prepares_and_serves_within_the_stated_memory(stack):
    write_text(stack.data / "text.jsonl", 60)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(stack.data / "gpt2")
    job = {"name": "sample", "batch_size": 16, "mode": "pack", "seq_len": 2048, "repack": True}
    job |= {"tokenizer": "gpt2/", "sources": {"text": {"path": "text.jsonl"}}}
    (stack.data / "job.yaml").write_text(yaml.safe_dump(job))
    for limit in (PREPARING, SERVING):
        stack.services["server"] |= {"mem_limit": limit, "memswap_limit": limit}
        stack.up()
        ranks = stack.ranks(2, "--seconds=0.001")
        ranks[0].train_past(2000)
        server = inspect(stack.container("server"))
        assert (server["RestartCount"], server["State"]["OOMKilled"]) == (0, False)
        for rank in ranks:
            rank.kill()
