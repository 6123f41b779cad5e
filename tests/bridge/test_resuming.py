"""Real gloo ranks that load what others saved, and the manual's recipes in real use."""

import argparse
import json
import re
from pathlib import Path

import pytest

from tests.support.cases import ROOT
from tests.support.processes import forks, run_python

pytestmark = [pytest.mark.torch, forks]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resuming")


@pytest.fixture(scope="module")
def reports(folder):
    run_python(Path(__file__).with_name("loading_ranks.py"), cwd=folder)
    jobs = {"load_on_four": 4, "save_on_two": 2, "resume_on_three": 3}
    return {
        job: [json.loads((folder / f"{job}-{rank}.json").read_text()) for rank in range(ranks)]
        for job, ranks in jobs.items()
    }


@pytest.fixture
def found(reports):
    """What each of the four ranks found in one case."""
    return lambda case: [report[case] for report in reports["load_on_four"]]


@pytest.mark.parametrize("source", ["whole.pt", "whole.safetensors", "distributed", "ranks"])
def test_each_rank_gets_the_shards_that_torch_cut(found, source):
    assert found(source) == [[]] * 4


def test_ranks_outside_the_mesh_take_part(found):
    assert found("some ranks") == [True] * 4


@pytest.mark.parametrize(
    ("case", "times"),
    [("rows", 1), ("rounded", 1), ("replicated rows", 2), ("columns", 2), ("alone", 4)],
)
def test_how_often_the_job_reads_each_byte(found, case, times):
    assert [(rank["right"], rank.get("error")) for rank in found(case)] == [(True, None)] * 4
    assert sum(rank["read"] for rank in found(case)) == pytest.approx(times, rel=0.02)


def test_the_job_fetches_a_url_about_once(found, folder):
    assert [rank["right"] for rank in found("served")] == [True] * 4
    assert 1 <= json.loads((folder / "served.json").read_text()) < 1.2


@pytest.mark.parametrize(
    "case", ["rows", "columns", "replicated rows", "alone", "unshown", "replica"]
)
def test_damage_raises_on_every_rank(found, case):
    for rank in found(f"damaged {case}"):
        assert re.match(r"CorruptError.*'table'.*CRC.*partly overwritten$", rank["error"])


def test_an_overflow_in_the_last_shard_raises_on_every_rank(found):
    errors = [rank["error"] for rank in found("overflow")]
    assert all("range of float16" in error for error in errors)
    assert ["on rank 3" in error for error in errors] == [True, True, True, False]


def test_no_rank_is_changed_if_one_cannot_start(found):
    for rank in found("one lacks it"):
        assert re.search("FileNotFoundError.*absent.pt", rank["error"])
        assert not rank["changed"]


def test_fsdp_saved_on_two_ranks_resumes_on_three(reports):
    saved = reports["save_on_two"][0]
    for resumed in reports["resume_on_three"]:
        assert resumed["state"] == saved["state"]
        assert resumed["losses"] == pytest.approx(saved["losses"], rel=1e-5)


@pytest.mark.needs("lightning")
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_through_the_manuals_plugin(torch, tmp_path, monkeypatch):
    import lightning

    monkeypatch.chdir(tmp_path)
    page, manual = (ROOT / "docs" / "training.md").read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)^```", page, re.M | re.S):
        exec(block, manual)

    class Model(lightning.LightningModule):
        def __init__(self, data, options):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def fit(epochs, folder, seed=0, **options):
        torch.manual_seed(seed)
        model = Model(Path("corpus"), argparse.Namespace(depth=2))
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            default_root_dir=folder,
            plugins=[manual["PtfmtIO"]()],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.eye(4), batch_size=2), **options)
        return model.layer.weight, trainer.checkpoint_callback.best_model_path

    _, path = fit(2, "first")
    saved = torch.load(path, weights_only=True)["hyper_parameters"]
    assert saved == {"data": "corpus", "options": {"depth": 2}}
    assert torch.equal(fit(4, "second", seed=1, ckpt_path=path)[0], fit(4, "whole")[0])


def test_ranks_that_find_different_files_under_one_name_change_nothing(found):
    for each in found("stale"):
        assert "ranks 0 and 1 found different checkpoints" in each["error"]
        assert not each["changed"]
