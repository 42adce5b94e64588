import collections
import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from checks import assert_close, padded_tokens, run_torch
from torch import nn
from torch.export import Dim

import octavo


def test_a_module_traced_on_one_row_takes_any_batch_and_is_left_untouched():
    module = nn.Sequential(nn.Linear(5, 10), nn.Dropout(0.5), nn.ReLU(inplace=True), nn.Linear(10, 1))
    module[0].eval()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    model = octavo.compile(module, (torch.randn(1, 5),), recipe="float")
    assert [part.training for part in module.modules()] == [True, False, True, True, True]
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())
    assert (model.inputs, model.outputs, model.task) == (["input"], ["output"], None)

    batches = [torch.randn(rows, 5) for rows in (1, 2, 33)]
    expected = [module.eval()(x).detach() for x in batches]
    nn.init.zeros_(module[3].weight)  # the model has its own copy
    for x, result in zip(batches, expected, strict=True):
        assert_close(model.run({"input": x})["output"], result)


def test_inputs_and_outputs_keep_their_names_and_one_tensor_may_fill_two_inputs():
    Result = collections.namedtuple("Result", "difference extras")

    class Named(nn.Module):
        def forward(self, Left, right, scale=1.0):
            return Result((Left - right) * scale, {"same": Left, "nothing": None})

    x = torch.randn(2, 3)
    model = octavo.compile(Named(), (x, x, 2.0), recipe="float")
    given = {"Left": np.ones((4, 3), np.float32), "right": np.zeros((4, 3))}
    found = model.run(given)
    assert list(found) == ["difference", "extras_same"] and (found["difference"] == 2).all()
    assert not np.shares_memory(found["extras_same"], given["Left"])


def test_an_example_dict_is_put_in_forwards_order_and_completed():
    source, pair = tiny.model(), tiny.tokenizer()(["the cat"], ["a dog"], return_tensors="pt")
    model = octavo.compile(source, {name: pair[name] for name in ("attention_mask", "input_ids")}, recipe="float")
    assert model.inputs == ["input_ids", "attention_mask", "token_type_ids"]
    assert_close(model.run(pair)["pooler_output"], run_torch(source, pair).pooler_output)


def test_segment_ids_are_ignored_only_where_the_source_ignores_them():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = tiny.model(family="Roberta", pad_token_id=1)

        def forward(self, input_ids, attention_mask):
            return self.body(input_ids, attention_mask).pooler_output

    pair = tiny.tokenizer()(["the cat"], ["a dog"], return_tensors="pt")
    assert octavo.compile(tiny.model(family="DistilBert"), recipe="float").run(pair)["last_hidden_state"].any()
    wrapped = octavo.compile(
        Wrapper(), padded_tokens([4]), recipe="float", tokenizer=tiny.tokenizer(), task="embedding"
    )
    assert wrapped.max_length == tiny.POSITIONS - 2
    with pytest.raises(octavo.OctavoError, match="unknown input 'token_type_ids'"):
        wrapped.run(pair)


def test_one_row_beside_two_does_not_tie_their_axes_together():
    class Similarity(nn.Module):
        def forward(self, queries, documents):
            return queries @ documents.T

    model = octavo.compile(Similarity(), (torch.ones(1, 8), torch.ones(2, 8)))
    assert model.run((np.ones((3, 8)), np.ones((5, 8))))["output"].tolist() == [[8] * 5] * 3


def test_a_half_precision_module_is_compiled_in_float():
    module = nn.Linear(4, 4).to(torch.bfloat16)
    x = torch.randn(2, 4).to(torch.bfloat16)
    found = octavo.compile(module, (x,), recipe="float").run((x,))["output"]
    assert module.weight.dtype == torch.bfloat16
    assert_close(found, module.float()(x.float()))


class Branching(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, x):
        return x * 2 if self.condition(x.shape[1]) else x + 1


@pytest.mark.parametrize(
    "condition",
    [
        lambda n: n > 8,
        lambda n: n > 300,
        lambda n: n == 1,
        lambda n: n % 2 == 0,
        lambda n: n % 160 == 0,
        lambda n: n == 200,
    ],
)
def test_a_branch_on_length_is_refused_at_compile_time(condition):
    with pytest.raises(octavo.OctavoError, match="computes something else"):
        octavo.compile(Branching(condition), (torch.randn(2, 16),), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))


def test_a_declared_range_keeps_to_one_side_of_a_branch():
    model = octavo.compile(
        Branching(lambda n: n > 8), (torch.ones(2, 16),), dynamic_shapes={"x": {1: Dim("width", min=9, max=50)}}
    )
    assert (model.run((np.ones((2, 9)),))["output"] == 2).all()
    for width, message in ((8, "at least 9"), (51, "at most 50")):
        with pytest.raises(octavo.OctavoError, match=message):
            model.run((np.ones((2, width)),))


def test_an_operator_that_we_lack_is_named_with_its_module_path():
    class Bessel(nn.Module):
        def forward(self, x):
            return torch.special.bessel_y1(x)

    module = nn.Sequential(collections.OrderedDict(body=nn.Sequential(nn.Linear(4, 4), Bessel())))
    with pytest.raises(octavo.OctavoError, match=r"aten\.special_bessel_y1.*'body\.1'.*test_sources\.py"):
        octavo.compile(module, (torch.randn(2, 4),))


def test_a_branch_on_data_or_a_change_of_state_is_refused():
    class Dependent(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    for module, message in ((Dependent(), "cannot capture Dependent"), (Counting(), "changes 'calls'")):
        with pytest.raises(octavo.OctavoError, match=message):
            octavo.compile(module, (torch.randn(2, 4),))
    assert module.calls == 0


def test_a_folder_without_a_tokenizer_compiles_for_run_only(tmp_path):
    source, inputs = tiny.model(), padded_tokens([5, 3])
    source.save_pretrained(tmp_path)
    model = octavo.compile(tmp_path)
    assert (model.task, model.tokenizer) == (None, None)
    assert_close(model.run(inputs)["pooler_output"], run_torch(source, inputs).pooler_output, 0.05)
    with pytest.raises(octavo.OctavoError, match="no text task"):
        model.predict(["cat"])


def test_a_checkpoint_without_its_head_is_refused_and_an_untrained_pooler_is_dropped(folders):
    with pytest.raises(octavo.OctavoError, match=r"no trained weights for question-answering.*qa_outputs"):
        octavo.compile(folders.folder("base"), task="question-answering")
    assert octavo.compile(folders.folder("masked"), task="embedding", recipe="float").outputs == ["last_hidden_state"]


def test_a_tokenizer_is_found_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    module, example = nn.EmbeddingBag(len(tiny.VOCABULARY), 3), (torch.ones(2, 4, dtype=torch.long),)
    model = octavo.compile(module, example, tokenizer="~/words", task="embedding", recipe="float")
    assert model.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()


def test_any_module_gets_predict_from_a_tokenizer_and_a_task():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(len(tiny.VOCABULARY), 3)

        def forward(self, ids):
            return self.table(ids).mean(1)

    module, tokenizer = Bag(), tiny.tokenizer()
    model = octavo.compile(
        module, (torch.ones(1, 4, dtype=torch.long),), tokenizer=tokenizer, task="embedding", recipe="float"
    )
    # It takes no mask, so padding would change its answers.
    for text, found in zip(tiny.TEXTS[:5], model.predict(tiny.TEXTS[:5]), strict=True):
        assert_close(found, module(tokenizer([text], return_tensors="pt").input_ids)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "int9"}, "unknown recipe 'int9'. Did you mean 'int8'"),
        ({"task": "embeding"}, "Did you mean 'embedding'"),
        ({"max_length": 1000}, f"at most {tiny.POSITIONS}"),
        ({"prompts": ["query"]}, "prompts must map"),
    ],
)
def test_bad_options_are_named(folders, options, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.compile(folders.folder("base"), **options)


def test_bad_sources_are_named(folders, tmp_path):
    damaged = shutil.copytree(folders.folder("base"), tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"half a download")
    remote = shutil.copytree(folders.folder("base"), tmp_path / "remote")
    (remote / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    for source, message in (
        ("/no/such/folder", "cannot find the model '/no/such/folder'"),
        (tmp_path, "has no config.json"),
        (damaged, "cannot load the weights"),
        (damaged / "config.json", "is a file"),
        (remote, "trust_remote_code"),
        (nn.Linear(2, 2), "needs an example"),
        (42, "cannot compile a"),
    ):
        with pytest.raises(octavo.OctavoError, match=message):
            octavo.compile(source)
