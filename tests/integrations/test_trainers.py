import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

import fxdebug
from tests import models
from tests.support import Net, assert_identical, failure_of, red, saved

lightning = pytest.importorskip("lightning")
ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 59).view(8, 7)]


def hf_train(model, folder, resume=None):
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True}
    arguments = hf.TrainingArguments(str(folder), use_cpu=True, report_to=[], **options)
    hf.Trainer(model, arguments, train_dataset=ROWS).train(resume)
    return model.state_dict()


def test_the_hugging_face_trainer_trains_saves_and_resumes_as_without(tmp_path, reports):
    plain = hf_train(models.build("llama")[0], tmp_path / "plain")
    assert_identical(hf_train(fxdebug.checked(models.build("llama")[0]), tmp_path / "checked"), plain)
    resumed = hf_train(
        fxdebug.checked(models.build("llama")[0]),
        tmp_path / "resumed",
        str(tmp_path / "checked" / "checkpoint-2"),
    )
    assert_identical(resumed, plain)
    assert not reports.exists()


def test_a_fault_under_the_hugging_face_trainer_is_found(tmp_path):
    model = fxdebug.checked(models.build("llama")[0])
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: (output * 0).sqrt())
    node = red(failure_of(hf_train, model, tmp_path))
    assert (node.module, node.function) == ("model.layers.1.mlp", "sqrt")


def test_generate_is_identical_and_a_fault_in_it_is_found():
    model, prompt = models.build("gpt2")[0].eval(), torch.tensor([[5, 6, 7]])
    expected = model.generate(prompt, max_new_tokens=5)
    assert_identical(fxdebug.checked(model).generate(prompt, max_new_tokens=5), expected)
    assert red(failure_of(model.generate, prompt + 99, max_new_tokens=5, error=IndexError)).module == "transformer.wte"


class Lit(lightning.LightningModule):
    def __init__(self, hidden=8):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.loss = Net(hidden), nn.MSELoss()

    def training_step(self, batch):
        return self.loss(self.net(batch), batch[:, :2])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(check, folder, epochs, hidden=8, resume=None, data=None):
    torch.manual_seed(0)
    model = check(Lit(hidden))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=folder, **quiet)
    trainer.fit(model, DataLoader(torch.randn(8, 4) if data is None else data, batch_size=4), ckpt_path=resume)
    return model.state_dict(), trainer.checkpoint_callback.best_model_path


def test_lightning_trains_saves_and_resumes_as_without(tmp_path, reports):
    plain, _ = fit(lambda model: model, tmp_path / "plain", 2)
    _, halfway = fit(fxdebug.checked, tmp_path / "first", 1)
    assert_identical(fit(fxdebug.checked, tmp_path / "second", 2, resume=halfway)[0], plain)
    assert not reports.exists()


def test_a_fault_in_lightnings_training_step_is_found(tmp_path, reports):
    report = failure_of(fit, fxdebug.checked, tmp_path, 1, hidden=7, error=RuntimeError)
    assert (red(report).module, saved(reports)) == ("net.fc2", ["Lit.json"])
    data = torch.ones(8, 4).index_fill(0, torch.tensor([5]), torch.nan)
    report = failure_of(fit, fxdebug.checked, tmp_path, 1, data=data)
    assert (red(report).op, report.step) == ("placeholder", 2)
