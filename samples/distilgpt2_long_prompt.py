"""A pretrained model generates the same text when checked, and then gets a prompt that is too long for it.

Needs `pip install transformers`, and downloads distilgpt2 (350 MB).
"""

import contextlib

from transformers import AutoModelForCausalLM, AutoTokenizer

import fxdebug

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def complete(prompt: str) -> str:
    inputs = tokenizer(prompt, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)[0])


print("plain:  ", repr(complete("The hardest bugs to find are")))
fxdebug.checked(model)
print("checked:", repr(complete("The hardest bugs to find are")))

with contextlib.suppress(IndexError):
    complete("and so on " * 400)  # the model has 1,024 positions
