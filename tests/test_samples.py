import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import fxdebug
from tests.support import loaded, program, red, related, said, saved

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.mark.parametrize(
    ("sample", "op", "cause"),
    [
        ("wrong_size", "linear", "flatten"),
        ("nan_forward", "softmax", "masked_fill"),
        ("float16_overflow", "matmul", "layer_norm"),
        ("nan_backward", "sqrt", None),
        ("inplace_error", "sigmoid", "setitem"),
    ],
)
def test_a_sample_fails_where_its_docstring_says(sample, op, cause, reports):
    runpy.run_path(str(SAMPLES / f"{sample}.py"))
    assert (red().function, len(saved(reports, ".svg"))) == (op, 1)
    assert cause is None or cause in [node.function for node in related()]
    assert fxdebug.last_report().failure.hints


def test_the_diverging_job_gets_one_report_though_it_overflows_in_several_places(reports):
    with program():
        runpy.run_path(str(SAMPLES / "diverging.py"))
    (report,) = loaded(reports)
    assert "the learning rate jumped from 0.05 to 0.5 at step 60" in said(report)


@pytest.fixture
def distilgpt2():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json"])
    except OSError as error:
        pytest.skip(f"distilgpt2 can't be downloaded: {type(error).__name__}")


def run(*command):
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result


def test_distilgpt2_generates_the_same_text_and_runs_out_of_positions(distilgpt2, reports, capsys):
    runpy.run_path(str(SAMPLES / "distilgpt2_long_prompt.py"))
    plain, checked = (line.split(None, 1)[1] for line in capsys.readouterr().out.splitlines())
    assert plain == checked
    assert red(fxdebug.load(reports / "GPT2LMHeadModel.json")).module == "transformer.wpe"


def test_fine_tuning_under_run_is_identical_and_a_fault_at_step_20_is_named(distilgpt2, reports, monkeypatch):
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, since each step allocates its gradients anew
    script = SAMPLES / "distilgpt2_finetune.py"
    plain, checked = run(script), run("-m", "fxdebug", "run", script, "--fault")
    healthy_steps, found, _ = plain.stdout.partition("step 20")
    assert found
    assert checked.stdout.startswith(healthy_steps)
    (path,) = reports.glob("*.json")
    report = fxdebug.load(path)
    assert (report.step, red(report).target) == (20, "transformer.h.3.mlp.c_fc.weight")
    assert any("between steps 19 and 20" in hint for hint in report.failure.hints)


def test_compare_finds_the_difference_in_the_port_of_distilgpt2(distilgpt2):
    sample = runpy.run_path(str(SAMPLES / "distilgpt2_port.py"))
    (reference, tokens), port = sample["original"](), sample["port"]()
    assert fxdebug.compare(reference, sample["mended"](), (tokens,)).failure is None
    del reference.transformer.h[2:], port.blocks[2:]  # the later blocks would only take time
    node = red(fxdebug.compare(reference, port, (tokens,)))
    assert (node.module, node.function) == ("blocks.0", "gelu")
