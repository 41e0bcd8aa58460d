"""The words for each mistake. The rules in lint/rules fill in the blanks, with the user's own names and lines."""

import dataclasses
from typing import NamedTuple

from fxdebug.schema.data import MAX_HINTS, Phase, Run, Verdict


class Wording(NamedTuple):
    rule: str  # its name in the docs and in a lint's line
    phase: Phase
    symptom: str  # follows the model's name in the headline, and may use the numbers of the whole training
    cause: str
    advice: str


def explain(run: Run) -> Run:
    """A mistake's report with its headline, its cause and its hints."""
    assert run.failure is not None and run.mistake is not None and run.circumstances is not None
    (key, names), *others = run.circumstances["mistakes"]
    words = WORDINGS[key]
    also = [f"also, {WORDINGS[other].cause.format(**its_names)}" for other, its_names in others]
    cause, advice = words.cause.format(**names), words.advice.format(**names)
    failure = dataclasses.replace(run.failure, message=cause, hints=(advice, *also))
    mistake = dataclasses.replace(run.mistake, symptom=words.symptom.format(**names))
    verdict = Verdict("", cause, advice=advice, hints=tuple(also[:MAX_HINTS]))
    return dataclasses.replace(run, failure=failure, mistake=mistake, verdict=verdict)


_NO_GRADIENT = "is not learning: no {gradient} has reached {count} of its {total} weights"
_ZERO_GRADIENT = "is not learning: the gradient of {count} of its {total} weights is zero"
_FLAT = "is not learning: its loss hasn't fallen"
_UNCHANGED = "is not learning: none of its weights has changed"
_LEFT_OUT = "is not learning: nothing updates {count} of its {total} weights"
_WRONG_LOSS = "is trained on another loss than was meant"
_MIXED = "mixes the samples of its batch"
_SAME_BATCH = "has been trained on one and the same batch for {steps} steps"
_WORKERS = "gets the same data from every worker of its DataLoader"
_NOT_LOADED = "is used without the weights of its checkpoint"
_HELD = "so no {gradient} reaches {weights}, which {optimiser} is to train"
_MATCHED = "load_state_dict(strict=False){where} matched {matched} of the checkpoint's {given} keys"
_NO_OPTIMISER = "so the optimiser, {optimiser}, never got {weights}"

WORDINGS = {
    # The gradient doesn't arrive
    "cut": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "{op} cuts the graph on the way to the loss, " + _HELD,
        "pass the tensor itself on; if that part is to stay frozen, say so with requires_grad_(False)",
    ),
    "cut-discrete": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "{op} gives whole numbers or truth values, which are not differentiable, " + _HELD,
        "compute the loss from the scores themselves, or use gumbel_softmax or a straight-through estimator",
    ),
    "cut-python": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "{op} takes a result out of the graph as plain numbers, and the loss is made from {rebuilt}, " + _HELD,
        "compute the loss from the tensors themselves, with torch's own ops; torch.stack joins them with their graphs",
    ),
    "cut-leaf": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "the graph is cut after {op}: the loss is made from a new leaf tensor in the place of its result, " + _HELD,
        "pass that result itself on, and don't wrap it in Variable, nn.Parameter or torch.Tensor",
    ),
    "cut-copy": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "{op} copies the numbers of its tensors and leaves their graph behind, " + _HELD,
        "join tensors with torch.stack, and pass a single one on as it is; requires_grad=True brings no graph back",
    ),
    "cut-reentrant": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "{op} is reentrant and none of its inputs needs a gradient, which cuts the graph inside it, " + _HELD,
        "pass use_reentrant=False to checkpoint",
    ),
    "cut-sample": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "{op} runs inside a distribution's sample(), which builds no graph, " + _HELD,
        "draw with rsample(); if the distribution has none, train through the log_prob of the draw",
    ),
    "cut-no_grad": Wording(
        "no-gradient", "forward", _NO_GRADIENT,
        "{op} runs under no_grad or inference_mode, which builds no graph, " + _HELD,
        "take that call out of the no_grad block",
    ),
    "unused": Wording(
        "no-gradient", "update", _FLAT,
        "no recorded op leads to the loss from {weights}, which {optimiser} is to train",
        "see whether that part is meant to be used",
    ),
    "all-frozen": Wording(
        "no-gradient", "update", _UNCHANGED,
        "every parameter that {step} holds is frozen, with requires_grad=False, so none gets a gradient",
        "call requires_grad_() on those that are to be trained, and make the optimiser from those",
    ),
    # It arrives as zero
    "dead": Wording(
        "zero-gradient", "backward", _ZERO_GRADIENT,
        "{op} is dead: it gives {result} for every input, so the gradient of {weights} is zero",
        "use leaky_relu or softplus there, or nothing on an output; if it died in training, lower the learning rate",
    ),
    "clamped": Wording(
        "zero-gradient", "backward", _ZERO_GRADIENT,
        "{op} holds every input at its limit of {result}, where it has no slope, so the gradient of {weights} is zero",
        "clamp only for evaluation, squash with a sigmoid, or start the values within the limits",
    ),
    "zero-slope": Wording(
        "zero-gradient", "backward", _ZERO_GRADIENT,
        "{op} is a step function, whose slope is zero everywhere, so the gradient of {weights} is zero",
        "leave it out while training, or pass the gradient straight through: x + (step(x) - x).detach()",
    ),
    "zero-factors": Wording(
        "zero-gradient", "backward", _ZERO_GRADIENT,
        "both factors of {op} start at zero, and each one's gradient is the other, so nothing moves {weights}",
        "initialise one of the two at random",
    ),
    "single-element": Wording(
        "zero-gradient", "backward", _ZERO_GRADIENT,
        "{op} works over a dimension of size 1, so it always gives {result} and the gradient of {weights} is zero",
        "check its dim; for one logit use sigmoid, or binary_cross_entropy_with_logits as the loss",
    ),
    "zero": Wording(
        "zero-gradient", "backward", _FLAT,
        "{op} gets a gradient and passes only zero on to {weights}",
        "look at its operands: a mask or a factor that is 0 throughout, or values beyond where it has a slope",
    ),
    "equal-pair": Wording(
        "zero-gradient", "forward", _FLAT,
        "the two sides of {op} are identical in every batch, so their difference is zero and their gradients cancel",
        "check that both halves of each pair, such as the chosen and the rejected answer, still differ after "
        "truncation and masking",
    ),
    "unscaled": Wording(
        "saturated", "forward", "is held back by its unscaled input",
        "{op} is saturated in {share} of its results, where its gradient is nearly zero, because the input is "
        "unscaled: its values reach {input_peak}",
        "normalise the input to a scale of about 1",
    ),
    "saturated": Wording(
        "saturated", "forward", _FLAT,
        "{op} is saturated in {share} of its results, where its gradient is nearly zero: its operand reaches {peak}",
        "scale that operand down, by a smaller initialisation, a norm, or for attention a division by sqrt(dim)",
    ),
    # The update doesn't happen
    "no-step": Wording(
        "no-update", "update", "is not learning: none of its weights has changed in {steps} backward passes",
        "backward(){where} computes gradients, but the step() of their optimiser, {optimiser}, is never called",
        "call optimizer.step() after backward()",
    ),
    "not-in-place": Wording(
        "no-update", "update", "is not learning: none of its weights has changed in {steps} backward passes",
        "{op} makes a new tensor from a weight, so the update never reaches the weight itself",
        "update it in place under no_grad, as in p -= lr * p.grad",
    ),
    "cleared": Wording(
        "no-update", "update", "is not learning: its gradients are gone before each update",
        "the gradients from backward(){where} are cleared before {step} can use them",
        "move zero_grad() to just after step()",
    ),
    "clipped-to-zero": Wording(
        "no-update", "update", "is not learning: its gradients are gone before each update",
        "clip_grad_norm_{where} has a max_norm of 0, so it sets every gradient to zero before {step}",
        "give it a positive max_norm, or leave the call out",
    ),
    "thrown-away": Wording(
        "lost-gradient", "update", "learns from only one batch in {passes}",
        "backward(){where} runs {passes} times for each {step}, but the gradients are cleared between those passes, "
        "so only the last batch counts",
        "to accumulate, call zero_grad() only after step(); or else call step() after each backward()",
    ),
    "stale": Wording(
        "stale-gradient", "update", "is updated with gradients that pile up",
        "{step} uses the gradients of its last step again, in {weights}: they are never cleared, and accumulate",
        "call its zero_grad() between two steps",
    ),
    "rate-vanished": Wording(
        "no-rate", "update", "stopped learning at step {vanished_from}",
        "the learning rate of {step} had decayed from {peak_rate} to nearly zero by step {vanished_from}, and has "
        "stayed there",
        "see whether the scheduler counts epochs and is stepped after each batch, or was given too few steps",
    ),
    "rate-zero": Wording(
        "no-rate", "update", _UNCHANGED,
        "the learning rate of {step} has been zero in all of its steps",
        "check lr; a scheduler that warms up from 0 needs its step() to be called, and must not round its factor down",
    ),
    "rounded": Wording(
        "rounded-update", "update", _FLAT,
        "the updates of {step} round away: at a learning rate of {rate} they are too small for the precision of "
        "{dtype}, and leave {share} of the weights' elements unchanged",
        "keep the weights in float32, and compute in {dtype} with torch.autocast",
    ),
    "too-small": Wording(
        "rounded-update", "update", _FLAT,
        "the updates of {step} round away: at a learning rate of {rate} they are too small for {dtype}, and leave "
        "{share} of the weights' elements unchanged",
        "raise the learning rate, and see whether the gradients vanish on their way",
    ),
    # It updates the wrong thing
    "left-out": Wording(
        "not-optimised", "update", _FLAT,
        "gradients reach {weights}, which no optimiser holds and nothing updates",
        "pass those parameters to the optimiser too; if they are to stay frozen, say so with requires_grad_(False)",
    ),
    "left-out-all": Wording(
        "not-optimised", "update", _UNCHANGED,
        "gradients reach {weights}, which no optimiser holds, and none of the parameters that {step} updates gets one",
        "make the optimiser from this model, after the model has been built, copied or replaced",
    ),
    "left-out-replaced": Wording(
        "not-optimised", "update", _LEFT_OUT,
        "a part of the model was replaced after the optimiser was made, so {step} still holds the old parameters and "
        "never updates {weights}",
        "make the optimiser after the last change to the model, or add them with add_param_group",
    ),
    "left-out-thawed": Wording(
        "not-optimised", "update", _LEFT_OUT,
        "the optimiser was made while a part was frozen, so {step} never updates {weights} now that it is unfrozen",
        "add those parameters with add_param_group, or give the optimiser the frozen ones too",
    ),
    "left-out-container": Wording(
        "not-optimised", "update", _LEFT_OUT,
        "{attribute} is a plain {container}, which registers no parameters, " + _NO_OPTIMISER,
        "use nn.ModuleList, nn.ModuleDict or nn.ParameterList",
    ),
    "left-out-converted": Wording(
        "not-optimised", "update", _LEFT_OUT,
        "{attribute} is no registered parameter, but the result of .to() or another op on one, " + _NO_OPTIMISER,
        "convert first and wrap last, as in nn.Parameter(tensor.to(...))",
    ),
    "left-out-tensor": Wording(
        "not-optimised", "update", _LEFT_OUT,
        "{attribute} is a plain tensor and no registered parameter, " + _NO_OPTIMISER,
        "wrap it in nn.Parameter",
    ),
    "made-in-forward": Wording(
        "not-optimised", "forward", "makes a new layer in each call",
        "a layer is created inside forward{where}, so its weights are random each time and no optimiser holds them",
        "create it once, in __init__",
    ),
    # Samples are mixed
    "mixed-by-view": Wording(
        "mixed-samples", "forward", _MIXED,
        "{op} turns {given} into {made} without moving the batch axis, so each row mixes different samples",
        "move the axes with transpose or permute first, and reshape after that",
    ),
    "view-for-permute": Wording(
        "mixed-samples", "forward", "scrambles the elements of a tensor",
        "{op} turns {given} into {made}, which swaps no axes: it reads the same elements in rows of another length",
        "move the axis with permute or transpose, and reshape after that if need be",
    ),
    "mixed-by-sequence": Wording(
        "mixed-samples", "forward", _MIXED,
        "{op} takes the batch for its sequence, so it runs across the samples and not along each one",
        "set its batch_first to match its input (batch_first=True for [batch, time, features]), or transpose that",
    ),
    "mixed-by-softmax": Wording(
        "mixed-samples", "forward", _MIXED,
        "{op} normalises {given} over the batch dimension, so each sample's result depends on the other samples",
        "give it the dim of the classes or the positions, often dim=-1",
    ),
    # The loss is not what was meant
    "broadcast": Wording(
        "loss-broadcast", "forward", _WRONG_LOSS,
        "{op} broadcasts [{n},1] against [{n}] to [{n},{n}], so each row meets all others",
        "give both one shape, with squeeze(1) or unsqueeze(1)",
    ),
    "softmax-twice": Wording(
        "softmax-twice", "forward", _WRONG_LOSS,
        "{op} takes {wanted}, and gets {given}{origin}",
        "{remedy}",
    ),
    "shifted-twice": Wording(
        "wrong-labels", "forward", "is trained to predict the token after the next",
        "the labels of {loss} are two tokens ahead of the input: they were shifted already, and {op} shifts them again",
        "pass the input ids themselves as labels to a model that shifts them itself",
    ),
    "not-shifted": Wording(
        "wrong-labels", "forward", "is trained to copy its input",
        "the labels of {op} are the input's own tokens and are not shifted, so a causal model sees each answer",
        "compare logits[:, :-1] with labels[:, 1:], so that it predicts the next token",
    ),
    "one-class": Wording(
        "wrong-labels", "forward", "is trained on a single class",
        "every label that {loss} has been given is {label}, so the target has only one class",
        "look at the labels that the data set returns; a mask that is scaled to 0..1 and cast to long is all zero",
    ),
    "one-class-by-cast": Wording(
        "wrong-labels", "forward", "is trained on a single class",
        "every label that {loss} has been given is {label}, so the target has only one class left after {op}",
        "don't scale a mask of class numbers as an image is scaled, by 1/255, before it is cast to whole numbers",
    ),
    "faint-labels": Wording(
        "wrong-labels", "forward", "is trained on a single class",
        "no label that {op} has been given is above 1/255, so the target is as good as all zero: one class is left",
        "don't scale a mask of 0 and 1 as an image is scaled, by 1/255",
    ),
    # The mode is wrong
    "eval-left-on": Wording(
        "eval-in-training", "update", "is trained in eval mode",
        "{model} is trained on in the eval() that was called{where} for an evaluation, so {layer} {effect}",
        "call train() again after each evaluation",
    ),
    "trained-in-eval": Wording(
        "eval-in-training", "update", "is trained in eval mode",
        "{model} is updated while all of it is in eval(), so {layer} {effect}",
        "call train() before training",
    ),
    "evaluated-in-train": Wording(
        "train-in-evaluation", "forward", "is evaluated in train mode",
        "the evaluation{where} runs {model} without eval(), so {effects}",
        "call eval() before it, and train() after it",
    ),
    "dropout-on": Wording(
        "dropout-in-eval", "forward", "drops units in eval mode",
        "{op} is still on after eval(): the functional dropout takes training=True unless it is told otherwise",
        "pass training=self.training, or use nn.Dropout",
    ),
    "attention-dropout-on": Wording(
        "dropout-in-eval", "forward", "drops units in eval mode",
        "the dropout of {op} is still on after eval(): it applies its dropout_p in any mode",
        "pass dropout_p=self.p if self.training else 0.0",
    ),
    # The data doesn't change
    "same-batch-loader": Wording(
        "same-data", "forward", _SAME_BATCH,
        "each step fetches a batch, and {op} gets the same {size} of the data set's {total} samples every time",
        "loop over the DataLoader: next(iter(loader)) starts it from its first batch again",
    ),
    "same-sample": Wording(
        "same-data", "forward", _SAME_BATCH,
        "the DataLoader asks for other indices in each step, and {op} gets an identical batch every time",
        "see whether the data set's __getitem__ uses its index",
    ),
    "same-batch-stale": Wording(
        "same-data", "forward", _SAME_BATCH,
        "the DataLoader gives new batches, which nothing uses, and {op} gets the same old batch in every step",
        "pass the loop's own variables to the model",
    ),
    "same-draws": Wording(
        "same-data", "forward", _SAME_BATCH,
        "{op} draws the same random numbers in every step, so the batch never changes",
        "set the seed once, before the loop",
    ),
    "same-rows": Wording(
        "same-data", "forward", _SAME_BATCH,
        "the slice{where} takes the same {size} of {total} rows in every step, so the batch never changes",
        "advance its start from step to step",
    ),
    "workers-share-a-generator": Wording(
        "same-data", "forward", _WORKERS,
        "each of the {workers} workers of the DataLoader{where} has a copy of {data}'s generator {generator}, so all "
        "draw the same random numbers",
        "draw from torch's or NumPy's global generator, which each worker seeds anew, or seed it in a worker_init_fn",
    ),
    "workers-draw-alike": Wording(
        "same-data", "forward", _WORKERS,
        "the {workers} workers of the DataLoader{where} draw the same random numbers, so their batches are identical",
        "give each worker its own seed, such as torch.utils.data.get_worker_info().seed",
    ),
    "workers-repeat-samples": Wording(
        "same-data", "forward", _WORKERS,
        "each of the {workers} workers of the DataLoader{where} runs the same copy of {data}, so their batches are "
        "identical",
        "split its samples between the workers, or seed each one's random draws, with get_worker_info()",
    ),
    # Loading
    "load-strip-prefix": Wording(
        "nothing-loaded", "update", _NOT_LOADED,
        _MATCHED + ': they have the prefix "{theirs}", which the keys of {model} lack',
        'remove "{theirs}" from each key, so that {would_match} match, and load with strict=True',
    ),
    "load-add-prefix": Wording(
        "nothing-loaded", "update", _NOT_LOADED,
        _MATCHED + ': they lack the prefix "{ours}", which the keys of {model} have',
        'put "{ours}" before each key, so that {would_match} match, or load into that part of the model',
    ),
    "load-swap-prefix": Wording(
        "nothing-loaded", "update", _NOT_LOADED,
        _MATCHED + ': they have the prefix "{theirs}" where the keys of {model} have "{ours}"',
        'replace "{theirs}" with "{ours}" in each key, so that {would_match} match',
    ),
    "load-nested": Wording(
        "nothing-loaded", "update", _NOT_LOADED,
        _MATCHED + ': the weights lie one level down, under "{their_key}"',
        'load checkpoint["{their_key}"], with strict=True',
    ),
    "load-nothing": Wording(
        "nothing-loaded", "update", _NOT_LOADED,
        _MATCHED + ': it has keys such as "{their_key}", and {model} is missing such as "{our_key}"',
        "rename the keys, and load with strict=True",
    ),
    # Memory
    "kept-graphs": Wording(
        "kept-graphs", "forward", "keeps the graph of every step, so its memory grows",
        "memory grows {growth}: {holds}",
        "{advice}",
    ),
    # Ranks
    "ddp-bypassed": Wording(
        "ranks-apart", "update", "has different weights on different ranks",
        "{model} is called{where} past its DistributedDataParallel, as through .module, so no gradient is "
        "synchronised and the ranks' weights drift apart",
        "call the DDP wrapper itself",
    ),
    "ddp-never-synced": Wording(
        "ranks-apart", "update", "has different weights on different ranks",
        "{model} is called{where} under DDP's no_sync even in the last pass of a step, so no gradient is "
        "synchronised and the ranks' weights drift apart",
        "run the last forward and backward before each step() outside no_sync",
    ),
    "ranks-same-batches": Wording(
        "same-data", "update", "gets the same batches on different ranks",
        "the first two of DDP's {ranks} ranks got the same batch in each of {compared} steps, so they repeat each "
        "other's work",
        "give the DataLoader a DistributedSampler, or seed each rank's data with its rank",
    ),
}  # fmt: skip
