"""An ordinary Trainer script, which knows nothing of fxdebug. It prints the loss of each step.

    fxdebug run samples/distilgpt2_finetune.py             # silent, with the losses of a plain run
    fxdebug run samples/distilgpt2_finetune.py --fault     # a weight goes bad just before step 20

Needs `pip install transformers accelerate`, and downloads distilgpt2 (350 MB).
"""

import argparse
import tempfile
from typing import Any

import torch
import transformers as hf

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
options = parser.parse_args()

tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
for part in (model.transformer.wte, model.transformer.wpe, *model.transformer.h[:3]):
    part.requires_grad_(False)  # only the upper blocks are tuned, which is much quicker on a CPU
sentences = [f"{a} times {b} is {a * b}{'!' * (a % 3)}" for a in range(2, 9) for b in range(7, 13)]


class Steps(hf.TrainerCallback):
    def on_step_begin(self, args: Any, state: hf.TrainerState, control: Any, **_: Any) -> None:
        if options.fault and state.global_step + 1 == 20:
            with torch.no_grad():
                model.transformer.h[3].mlp.c_fc.weight[0, 0] = torch.nan

    def on_log(self, args: Any, state: hf.TrainerState, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            print(f"step {state.global_step}: loss {logs['loss']!r}")


with tempfile.TemporaryDirectory() as folder:
    arguments = hf.TrainingArguments(
        folder,
        max_steps=21,
        learning_rate=5e-5,
        per_device_train_batch_size=2,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = hf.Trainer(model, arguments, collator, [tokenizer(text) for text in sentences], callbacks=[Steps()])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
