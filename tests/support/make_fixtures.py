"""Write, with torch 2.13, the smallest files of the formats that spec/cases does not cover.

Run `python -m tests.support.make_fixtures`. Records that only describe source code are left out:
they would make every sweep longer, and they name the paths of the machine that wrote them.
"""

import contextlib
import io
import json
import pickle
import shutil
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint

from .archives import unzipped, zipped


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.arange(1.0, 7.0).reshape(2, 3))
        self.register_buffer("b", torch.tensor([7, 8, 9], dtype=torch.int16))

    def forward(self, x):
        return x * 2


def records_of(save, program):
    file = io.BytesIO()
    save(program, file)
    return unzipped(file.getvalue())


def without_traces(node):
    return {key: value for key, value in node.items() if key != "stack_trace"}


def main():
    state = dict(Model().state_dict())
    script = records_of(torch.jit.save, torch.jit.script(Model()))
    Path("script.pt").write_bytes(zipped({n: d for n, d in script.items() if "debug" not in n}))

    shapes = {"x": {0: torch.export.Dim("n", max=9)}}
    program = torch.export.export(Model(), (torch.ones(2),), dynamic_shapes=shapes)
    export = records_of(torch.export.save, program)
    for name in filter(lambda name: name.endswith(".json"), export):
        parsed = json.loads(export[name], object_hook=without_traces)
        export[name] = json.dumps(parsed, separators=(",", ":")).encode()
    Path("export.pt2").write_bytes(zipped(export))

    shutil.rmtree("distributed", ignore_errors=True)
    torch.distributed.checkpoint.save({**state, "at": {"step": 3}}, checkpoint_id="distributed")
    Path("plain.pkl").write_bytes(pickle.dumps({"w": state["w"], "b": state["b"].numpy()}, 4))
    safetensors.torch.save_file(state, "model.safetensors", {"format": "pt"})
    torch.save(state, "model.pt")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    with contextlib.chdir(Path(__file__).with_name("fixtures")):
        main()
