"""The code of the README, the tutorial and the recipes runs as it is written."""

import re
import shutil
import signal
from itertools import islice

import pytest
from transformers import AutoConfig

from feedline import Control, Loader
from tests.manual.pages import ROOT, blocks, name_of
from tests.support import wait_until

TUTORIAL = ROOT / "docs" / "tutorial.md"
PRETRAINING = ROOT / "docs" / "recipes" / "pretraining.md"
RECIPES = sorted(set(ROOT.glob("docs/recipes/*.md")) - {PRETRAINING})
END_OF_DOCUMENT = 256


def replay(session, job):
    return Loader(session.server.address, job, start_step=0, observe=True, format="numpy")


def test_the_readme_loads_serves_and_reweights(session, tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    session.run(blocks(ROOT / "README.md"))
    assert session.names["batch"]["input_ids"].shape == (8, 256)
    [change] = Control(session.server.url).changes("pretrain")
    with replay(session, "pretrain") as loader:
        loader.seek(change["step"])
        sources = [name for _ in islice(loader, 10) for name in loader.last.sources]
    assert abs(sources.count("docs") - 40) <= 1


def test_the_tutorial_changes_a_live_run_and_resumes_it_exactly(session):
    def lines(printed):
        found = re.findall(r"^step (\d+): (.*)\n", printed, re.MULTILINE)
        return {int(step): rest for step, rest in found}

    session.run(blocks(TUTORIAL, "Get a batch", "Mix and tokenize", "Start a server", "Train"))
    session.run(blocks(TUTORIAL, "Change the mixture"))
    [change] = Control(session.server.url).changes("tutorial")
    # Past the change, and some way past a checkpoint.
    last = next(step for step in range(60, 10_000, 50) if step >= change["step"])
    wait_until(lambda: last in lines(session.program_output()), f"step {last}", timeout=90)
    session.program.send_signal(signal.SIGINT)
    session.program.wait()
    first_run = lines(session.program_log.read_text())
    assert first_run[last].endswith("3 of 4 rows are sums")

    session.run(blocks(TUTORIAL, "Resume"))
    resumed = wait_until(lambda: lines(session.program_output()), "a step", timeout=90)
    start = min(resumed)
    assert start >= last - 10
    assert resumed[start] == first_run[start]


def test_the_page_for_users_of_datasets(session):
    session.run(blocks(ROOT / "docs" / "migrating.md"))


def test_the_page_on_load(session):
    session.run(blocks(ROOT / "docs" / "load.md"))
    assert 0 < len(session.names["labels"]) <= 8
    session.names["loader"].close()


def test_the_pretraining_run_works_and_repeats_nothing(session):
    session.run(blocks(PRETRAINING))
    with replay(session, "pretrain") as loader:
        steps = [(loader.last.sources, batch["input_ids"]) for batch in loader]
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


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize("page", RECIPES, ids=name_of)
def test_a_recipe_prints_what_it_shows(session, stand_ins, tmp_path, page):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    assert any(block.output for block in blocks(page)), "A recipe shows what comes out."
    session.run(blocks(page))


@pytest.mark.trainers
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", RECIPES, ids=name_of)
def test_a_recipe_prints_the_same_with_the_real_model(session, page):
    for name in re.findall(r'^MODEL = "(.+?)"', page.read_text(), re.MULTILINE):
        try:
            AutoConfig.from_pretrained(name)
        except OSError:
            pytest.skip(f"{name} is out of reach")
    session.run(blocks(page))
