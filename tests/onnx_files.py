"""A small encoder as PyTorch exports it."""

import tiny
import torch
from checks import padded_tokens


class Positional(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask)[0]


def exported(folder, family="Bert", attention="eager", opset=17, dynamo=False, layers=2):
    module, path = (
        Positional(tiny.model("Model", family, attn_implementation=attention, num_hidden_layers=layers)).eval(),
        folder / "float.onnx",
    )
    example, names = tuple(map(torch.from_numpy, padded_tokens([7, 5]).values())), ["input_ids", "attention_mask"]
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in names}
    sizes = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(
        module,
        example,
        path,
        input_names=names,
        output_names=["hidden"],
        opset_version=opset,
        dynamo=dynamo,
        verbose=False,
        **sizes,
    )
    return path
