"""Whole jobs of real libraries under `fxdebug run`, each with a healthy twin."""

import contextlib
import re

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

from tests import models
from tests.support import Net, assert_identical, line_of, loaded, program, red, related, said

lightning = pytest.importorskip("lightning")
TEXTS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 59).view(8, 7)]


def trained(model, folder, rows=TEXTS, **options):
    options = {"max_steps": 6, "per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True} | options
    trainer = hf.Trainer(
        model, hf.TrainingArguments(str(folder), use_cpu=True, report_to=[], **options), train_dataset=rows
    )
    trainer.train()
    return model.state_dict()


@pytest.fixture
def healthy(reports, capsys):
    """Asserts that a job is silent under `run`, and gives the very same result."""

    def check(job):
        results = []
        for checking in (contextlib.nullcontext, program):
            torch.manual_seed(0)
            with checking():
                results.append((job(), torch.rand(1)))
        assert_identical(*results)
        assert not reports.exists() and "fxdebug" not in capsys.readouterr().err

    return check


def test_gpt2_diverges_through_its_learning_rate(healthy, tmp_path, reports):
    def job(rate):
        schedule = {"max_steps": 70, "warmup_steps": 70, "lr_scheduler_type": "linear", "weight_decay": 0.0}
        return trained(models.build("gpt2", layers=1)[0], tmp_path, learning_rate=rate, **schedule)

    healthy(lambda: job(1e-2))
    with program():
        job(3e3)
    (report,) = loaded(reports)
    assert (report.failure.kind, report.name) == ("divergence", "GPT2LMHeadModel")
    assert set(report.history.series["max_norm"]) == {1.0} and "not in use" not in said(report)
    assert "the learning rate" in said(report) and report.script_line.code == "trainer.train()"


def test_float16_adamw_spoils_gpt2(healthy, tmp_path, reports):
    healthy(lambda: trained(models.build("gpt2")[0].bfloat16(), tmp_path, optim="adamw_torch"))
    with program():
        trained(models.build("gpt2")[0].half(), tmp_path, optim="adamw_torch")
    (report,) = loaded(reports)
    assert (report.failure.phase, report.training_step) == ("update", 1)
    assert "eps=1e-08 rounds to 0 in float16" in said(report) and report.script_line.code == "trainer.train()"


class Regressor(nn.Linear):
    def forward(self, features, labels):
        return {"loss": nn.functional.mse_loss(super().forward(features), labels)}


def test_a_bad_sample_under_the_trainer_has_its_index(healthy, tmp_path, reports):
    rows = [{"features": torch.randn(4), "labels": torch.randn(1)} for _ in range(40)]

    def job():
        return trained(Regressor(4, 1), tmp_path, rows, max_steps=10, gradient_accumulation_steps=2)

    healthy(job)
    rows[23]["features"][1] = torch.nan
    with program():
        job()
    (report,) = loaded(reports)
    assert re.search(r"row \d of the batch is sample 23 of the data set", said(report))


class Lit(lightning.LightningModule):
    def __init__(self, margin):
        super().__init__()
        self.net, self.margin = Net(), margin

    def training_step(self, batch):
        distance = self.net(batch).square().sum(1) - self.margin * (self.global_step == 2)
        return distance.sqrt().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_nan_born_in_lightnings_training_step(healthy, tmp_path, reports):
    def job(margin):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1, **quiet
        )
        trainer.fit(model := Lit(margin), DataLoader(torch.randn(16, 4), batch_size=2))
        return model.state_dict()

    healthy(lambda: job(0))
    with program():
        job(99)
    (report,) = loaded(reports)
    assert (report.training_step, line_of(red(report))) == (3, "return distance.sqrt().mean()")


def test_generate_dies_in_its_sampler(healthy, reports):
    def job(temperature):
        model, prompt = models.build("gpt2")[0].eval(), torch.tensor([[5, 6, 7]])
        return model.generate(prompt, max_new_tokens=5, do_sample=True, temperature=temperature)

    healthy(lambda: job(0.7))
    with pytest.raises(RuntimeError), program():
        job(1e-42)
    (report,) = loaded(reports)
    assert (red(report).function, related(report)[0].function) == ("multinomial", "div")
    assert "overflowed float32" in said(report) and "it divides by 1e-42" in said(report)
    assert report.script_line.code.startswith("return model.generate(")
