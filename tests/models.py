"""Ten real architectures at toy size, and a way to break each in a middle layer."""

import torch
import transformers as hf
from torch import nn

_TEXT = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def _tokens():
    """A batch whose second row is padded."""
    ids = torch.randint(3, 64, (2, 7))
    ids[1, 5:] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def _images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 2])}


def _gpt2(layers):
    config = hf.GPT2Config(vocab_size=64, n_embd=16, n_layer=layers, n_head=2, bos_token_id=1, eos_token_id=2)
    return hf.GPT2LMHeadModel(config), (), _tokens()


def _bert(layers):
    return hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=layers, **_TEXT)), (), _tokens()


def llama(layers):
    config = hf.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=1, **_TEXT)
    return hf.LlamaForCausalLM(config), (), _tokens()


def _mixtral(layers):
    config = hf.MixtralConfig(num_hidden_layers=layers, num_key_value_heads=1, num_local_experts=4, **_TEXT)
    return hf.MixtralForCausalLM(config), (), _tokens()


def _t5(layers):
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": layers}
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes)), (), _tokens()


def _vit(layers):
    sizes = {key: size for key, size in _TEXT.items() if key != "vocab_size"}
    config = hf.ViTConfig(image_size=16, patch_size=4, num_hidden_layers=layers, num_labels=3, **sizes)
    return hf.ViTForImageClassification(config), (), _images()


def _resnet(layers):
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, max(layers - 1, 1), 1], layer_type="basic", num_labels=3
    )
    return hf.ResNetForImageClassification(config), (), _images()


def _mamba(layers):
    config = hf.MambaConfig(vocab_size=64, hidden_size=16, state_size=4, num_hidden_layers=layers)
    return hf.MambaForCausalLM(config), (), _tokens()


def _transformer(layers):
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    masks = {
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5),
    }
    model = nn.Transformer(16, 2, layers, layers, 32, batch_first=True)
    return model, (torch.randn(2, 6, 16), torch.randn(2, 5, 16)), masks


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 16, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, tokens):
        states, _ = self.lstm(self.embed(tokens))
        return self.head(states)


def _lstm(layers):
    return Recurrent(), (_tokens()["input_ids"],), {}


_BUILDERS = {
    "gpt2": _gpt2,
    "bert": _bert,
    "llama": llama,
    "mixtral": _mixtral,
    "t5": _t5,
    "vit": _vit,
    "resnet": _resnet,
    "mamba": _mamba,
    "transformer": _transformer,
    "lstm": _lstm,
}
NAMES = list(_BUILDERS)


def build(name, seed=0, layers=3):
    """Return (model, args, kwargs). The weights are always the same; the seed picks the inputs."""
    torch.manual_seed(0)
    model = _BUILDERS[name](layers)[0]
    torch.manual_seed(seed + 1)
    return model, *_BUILDERS[name](layers)[1:]


def loss_of(output):
    return output.square().mean() if isinstance(output, torch.Tensor) else output.loss


def break_middle_layer(model):
    """Make a layer near the middle expect one more input feature than it gets. Returns its path."""
    kinds = (nn.Linear, nn.Conv2d, nn.LSTM, hf.pytorch_utils.Conv1D)
    # Mamba and MultiheadAttention use the weights of these without calling them.
    layers = [
        (path, layer) for path, layer in model.named_modules() if type(layer) in kinds and not path.endswith("dt_proj")
    ]
    path, layer = layers[(len(layers) - 1) // 2]
    if isinstance(layer, nn.LSTM):
        model.set_submodule(path, nn.LSTM(layer.input_size + 1, layer.hidden_size, batch_first=True))
    else:
        shape = list(layer.weight.shape)
        shape[0 if isinstance(layer, hf.pytorch_utils.Conv1D) else 1] += 1
        layer.weight = nn.Parameter(torch.zeros(shape))
    return path
