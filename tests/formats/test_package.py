"""`torch.package` archives."""

import io

import pytest

import ptfmt

from .samples import FILES, MODEL

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_one_pickle():
    with ptfmt.open(FILES / "package.pt") as checkpoint:
        assert (checkpoint.format, list(checkpoint)) == ("package", MODEL)
        assert checkpoint["bn.running_var"].numpy().tolist() == [1, 1]


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_several_pickles(torch, monkeypatch):
    from torch.package import PackageExporter, package_exporter

    monkeypatch.setattr(package_exporter, "_gate_torchscript_serialization", False)
    net, file = (
        torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)),
        io.BytesIO(),
    )
    forms = {
        "eager.pkl": net,
        "weights": net.state_dict(),
        "graph.pkl": torch.fx.symbolic_trace(net),
        "script.pkl": torch.jit.script(net),
    }
    with PackageExporter(file) as exporter:
        exporter.extern("**")
        exporter.save_text("m", "notes.txt", "text")
        for form, value in forms.items():
            exporter.save_pickle("m", form, value)
    with ptfmt.open(file.getvalue()) as checkpoint:
        found = {name: tensor.numpy().tolist() for name, tensor in checkpoint.items()}
    weights = net.state_dict().items()
    assert found == {f"m/{form}.{key}": w.tolist() for form in forms for key, w in weights}
