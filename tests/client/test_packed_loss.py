import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM


@pytest.mark.parametrize("mode", ["pack", "binpack"])
def test_a_packed_rows_loss_equals_that_of_its_documents_apart(service, mode):
    documents = [[5, 9, 7, 2], [11, 2, 4], [3, 8, 8, 6, 2]]
    source = {"path": service.records([{"ids": ids} for ids in documents]), "tokens": "ids"}
    job = service.job(mode=mode, seq_len=14, batch_size=1, pad_id=2, sources={"a": source})
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=2, initializer_range=0.5, **sizes)
    model = LlamaForCausalLM(config).eval()

    with service.loader(job, format="torch") as loader, torch.no_grad():
        packed = model(**next(loader), use_cache=False).loss * loader.last.tokens
        rows = [torch.tensor([ids]) for ids in documents]
        apart = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    assert packed.item() == pytest.approx(apart.item(), rel=1e-5)
