"""The manual's pretraining run, as it is written."""

import re

from feedline import Loader
from tests.support.servers import ServerProcess
from tests.test_manual import ROOT, snippets

PAGE = ROOT / "docs" / "pretraining.md"
END_OF_DOCUMENT = 256


def test_the_pretraining_run_works_and_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (job,), (data, *steps), names = snippets(PAGE, "yaml"), snippets(PAGE, "python"), {}
    exec(data, names)
    (tmp_path / "job.yaml").write_text(job)
    with ServerProcess(tmp_path, "job.yaml") as server:
        for code in steps:
            local = code.replace("localhost:7470", server.address)
            exec(local.replace("localhost:7471", server.url), names)
        options = {"start_step": 0, "observe": True, "format": "numpy"}
        with Loader(server.address, "pretrain", **options) as replay:
            steps = [(replay.last.sources, batch["input_ids"]) for batch in replay]
    sizes = [ids.size for _, ids in steps]
    assert sum(sizes[:-1]) < 60_000 <= sum(sizes)
    books = [
        row
        for sources, ids in steps
        for name, row in zip(sources, ids, strict=True)
        if name == "books"
    ]
    texts = [bytes(row[row < END_OF_DOCUMENT].tolist()) for row in books]
    chapters = [number for text in texts for number in re.findall(rb"Chapter (\d+),", text)]
    assert len(set(chapters)) == len(chapters) > 300
