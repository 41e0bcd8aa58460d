"""Ordinary `.pt2` files are drawn, and nothing in any of them runs as code. Each payload would make the file `ran`."""

import collections
import functools
import io
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import fxdebug
from tests.support import Apply

X = torch.ones(4, 3)
GRAPH = "models/model.json"
EXAMPLES = "data/sample_inputs/model.pt"
TOUCH = "open('ran', 'w').close()"


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"first one": nn.Linear(3, 2)})
        self.register_buffer("shift", torch.ones(2), persistent=False)
        self.constant = torch.ones(2)

    def forward(self, x, *, scale, mode):
        y = self.layers["first one"](x) * scale + self.shift + self.constant
        return {"an output": y.reshape(x.shape[0] * 2).clamp(min=-torch.inf), "mode": y.div(2, rounding_mode=mode)}


def saved(thing, save=torch.save):
    data = io.BytesIO()
    save(thing, data)
    return data.getvalue()


@functools.cache
def healthy_members():
    sizes = {"x": {0: torch.export.Dim("batch", max=64)}, "scale": None, "mode": None}
    program = torch.export.export(Net(), (X,), {"scale": torch.ones(2), "mode": "floor"}, dynamic_shapes=sizes)
    with zipfile.ZipFile(io.BytesIO(saved(program, torch.export.save))) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def members():
    return dict(healthy_members())


@pytest.fixture
def render(command, tmp_path):
    def run(members, *flags, folder="x/"):
        with zipfile.ZipFile("x.pt2", "w") as archive:
            for name, data in members.items():
                archive.writestr(folder + name, data)
        outcome = command("render", "x.pt2", "-o", "out.json", *flags)
        assert not (tmp_path / "ran").exists()
        return outcome

    return run


def is_drawn(outcome):
    return outcome.status == 0 and fxdebug.load("out.json").failure is None


def with_field(members, field, change):
    """Change the text in each field of that name."""

    def edit(fields):
        return {name: change(value) if name == field and value else value for name, value in fields.items()}

    edited = json.loads(members[GRAPH], object_hook=edit)
    assert edited != json.loads(members[GRAPH])
    return members | {GRAPH: json.dumps(edited)}


def with_entry(members, kind, data, **fields):
    """Replace the first weight or constant."""
    index = f"data/{kind}/model_{kind}_config.json"
    entries = json.loads(members[index])
    entry = next(iter(entries["config"].values()))
    entry.update(fields, use_pickle=True)
    return members | {index: json.dumps(entries), f"data/{kind}/{entry['path_name']}": data}


def in_the_old_format(members, **changes):
    net = Net()
    return {
        "version": "8.2",
        "serialized_exported_program.json": members[GRAPH],
        "serialized_state_dict.pt": saved(dict(net.named_parameters())),
        "serialized_constants.pt": saved({"shift": net.shift, "constant": net.constant}),
        "serialized_example_inputs.pt": members[EXAMPLES],
    } | {f"serialized_{name}.pt": data for name, data in changes.items()}


def test_an_ordinary_archive_is_drawn(render, members):
    assert is_drawn(render(members))
    assert "layers.first one" in {node.module for node in fxdebug.load("out.json").nodes}


def test_an_archive_of_the_old_format_is_drawn(render, members):
    assert is_drawn(render(in_the_old_format(members), folder=""))


def test_a_pickled_weight_is_loaded_if_it_is_a_tensor(render, members):
    assert is_drawn(render(with_entry(members, "weights", saved(nn.Parameter(torch.ones(2, 3))))))


def in_other_modes(x):
    with torch.no_grad():
        x = x + 1
    with torch.autocast("cpu"):
        return x @ x.T


@pytest.mark.parametrize("function", [in_other_modes, lambda x: x[x > 0].sum() * x.max().item()])
def test_subgraphs_and_sizes_that_depend_on_values_are_drawn(function, command):
    torch.export.save(torch.export.export(Apply(function), (X,)), "x.pt2")
    assert is_drawn(command("render", "x.pt2", "-o", "out.json"))


def test_an_input_that_the_program_was_not_exported_for_is_a_failure(command):
    torch.export.save(torch.export.export(nn.ReLU(), (X,)), "x.pt2")
    assert command("render", "x.pt2", "--input", "f32[5,3]", "-o", "out.json").status == 0
    assert "to be equal to 4, but got 5" in fxdebug.load("out.json").failure.message


def test_pickled_examples_are_refused_and_not_needed(render, command):
    torch.export.save(torch.export.export(nn.ReLU(), (X,)), "good.pt2")
    with zipfile.ZipFile("good.pt2") as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    members[EXAMPLES] = saved(Touch())
    assert render(members).refused("sample_inputs/model.pt is a pickle of more than tensors")
    assert command("compare", "x.pt2", "good.pt2").refused("give the inputs with --input")
    assert is_drawn(render(members, "--input", "f32[4,3]"))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda members: with_entry(members, "weights", saved(Touch())),
        lambda members: with_entry(members, "constants", saved(Touch())),
        lambda members: with_entry(members, "constants", pickle.dumps(Touch()), path_name="opaque_obj_0"),
        lambda members: with_entry(members, "constants", saved(Touch()), path_name="custom_obj_0"),
        lambda members: members | {"data/weights/model.pt": saved(Touch())},
        lambda members: members | {"data/constants/model.pt": pickle.dumps(Touch(), 2)},
    ],
)
def test_a_pickle_among_the_tensors_is_refused(spoil, render, members):
    assert render(spoil(members)).refused("code from a file is never run")


@pytest.mark.parametrize("part", ["state_dict", "constants", "example_inputs"])
def test_a_pickle_in_the_old_format_is_refused(part, render, members):
    assert render(in_the_old_format(members, **{part: saved(Touch())}), folder="").refused("is a pickle")


def tree(kind, context):
    return json.dumps([1, {"type": kind, "context": context, "children_spec": []}])


IN_QUOTES = '"+str(open(chr(114)+chr(97)+chr(110), chr(119)))+"'
AN_ENUM = json.dumps([{"__enum__": True, "fqn": "payload:Kind", "name": "one"}])
A_FACTORY = {"default_factory_module": "payload", "default_factory_name": "make", "dict_context": []}


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("expr_str", lambda old: f"{TOUCH} or {old}"),
        ("expr_str", lambda old: f"Max({TOUCH!r}, {old})"),
        ("parameter_name", lambda old: old + IN_QUOTES),
        ("forward_arg_names", lambda old: [*old[:-1], f"{old[-1]}={TOUCH}"]),
        ("name", lambda old: f"{old}={TOUCH}" if old == "scale" else old),
        ("in_spec", lambda old: old.replace("scale", f"'+str({TOUCH})+'")),
        ("out_spec", lambda old: tree("builtins.dict", AN_ENUM)),
        ("out_spec", lambda old: tree("builtins.dict", AN_ENUM.replace("_", "\\u005f"))),
        ("out_spec", lambda old: tree("collections.defaultdict", A_FACTORY)),
        ("target", lambda old: "torch.os.system"),
        ("target", lambda old: "_operator.call"),
        ("target", lambda old: "torch.ops.aten.from_file.default"),
        ("target", lambda old: "torch.ops.aten.add.__init__"),
        ("target", lambda old: "torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch"),
    ],
)
def test_code_in_the_graphs_text_is_refused(field, change, render, members, tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text(TOUCH)
    monkeypatch.syspath_prepend(tmp_path)
    assert render(with_field(members, field, change)).refused(f"the graph's {field}")


def test_a_defaultdict_of_lists_is_no_code(command):
    program = torch.export.export(Apply(lambda x: collections.defaultdict(list, y=x + 1)), (X,))
    torch.export.save(program, "x.pt2")
    assert is_drawn(command("render", "x.pt2", "-o", "out.json"))


def test_guards_are_left_out(render, members):
    graph = json.loads(members[GRAPH]) | {"guards_code": [f"{TOUCH} is None"]}
    assert is_drawn(render(members | {GRAPH: json.dumps(graph)}))


def test_a_string_input_is_never_written_into_a_guard(render, members):
    assert render(with_field(members, "as_string", lambda old: f"'+str({TOUCH})+'")).status == 0


def test_compiled_code_and_further_programs_are_left_out(render, members):
    more = {
        "data/aotinductor/model/model.wrapper.so": b"no library",
        "models/other.json": members[GRAPH],
        "data/sample_inputs/other.pt": saved(Touch()),
    }
    assert is_drawn(render(members | more))
    assert render(more).refused("holds AOTInductor's compiled code")
