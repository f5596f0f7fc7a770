import importlib.metadata

import pytest

from moe_jax import cli
from moe_jax.device import Device

CPU, L40S = Device("cpu", is_gpu=False), Device("NVIDIA L40S", is_gpu=True, capability=89)


@pytest.mark.parametrize("command", ["run", "bench", "tune --shapes 64x64x4x2"])
@pytest.mark.parametrize(
    ("backend", "device", "need"),
    [
        ("mosaic", CPU, "a Hopper GPU"),
        ("mosaic", L40S, "a Hopper GPU"),
        ("triton", CPU, "an NVIDIA GPU"),
    ],
)
def test_a_backend_without_its_gpu_is_bad_input(
    monkeypatch, capsys, command, backend, device, need
):
    monkeypatch.setattr(cli, "device_of", lambda _: device)

    assert cli.main([*command.split(), "--backend", backend]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert f"{backend} backend needs {need}" in line and device.kind in line


@pytest.mark.parametrize(
    ("installed", "shown"), [("1.2.3", "moe-jax 1.2.3"), (None, "not installed")]
)
def test_the_version_is_the_installed_one(monkeypatch, capsys, installed, shown):
    def version(name):
        if installed is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(importlib.metadata, "version", version)

    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])

    assert shown in capsys.readouterr().out
