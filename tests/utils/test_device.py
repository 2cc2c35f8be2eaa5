"""The option `device`. The presence of a GPU is simulated."""

import logging
from types import SimpleNamespace

import pytest
from fixtures.models import requires_torch

import hiersql
from hiersql.models.ensembles import boosting, lightgbm_device
from hiersql.models.sequential import sasrec_device
from hiersql.utils import device
from hiersql.utils.logging import suppress_logging


@pytest.fixture
def set_gpu(monkeypatch):
    monkeypatch.setattr(device, "_device", "auto")
    return lambda has_gpu: monkeypatch.setattr(device, "has_gpu", lambda: has_gpu)


class FakeLightGBM:
    """A build that supports only `device_types`."""

    basic = SimpleNamespace(LightGBMError=OSError)

    def __init__(self, *device_types):
        self.device_types = device_types
        self.Dataset = slice

    def train(self, params, dataset, round_count):
        if params["device_type"] not in self.device_types:
            raise OSError


@pytest.mark.parametrize(
    "command",
    [["evaluate"], ["train", "name", "--model", "popular"], ["tune", "name"], ["recommend", "name"]],
)
def test_cli_cuda_without_gpu_raises(set_gpu, cli, tmp_path, command):
    set_gpu(False)
    output = cli(command[0], tmp_path / "w.duckdb", *command[1:], "--device", "cuda", status=1)
    assert "--device cuda needs an NVIDIA GPU" in output.err


def test_connect_unknown_device_raises(tmp_path):
    with pytest.raises(hiersql.InvalidArgumentError, match="must be auto, cpu or cuda, not 'gpu'"):
        hiersql.connect(tmp_path / "w.duckdb", device="gpu")


def test_run_argument_overrides_device_of_project_file(set_gpu, tmp_path):
    set_gpu(False)
    (tmp_path / "log.csv").write_text("user,item\na,b\n")
    (project := tmp_path / "project.toml").write_text('device = "cuda"\n[load]\ninteractions = "log.csv"')
    with pytest.raises(hiersql.InvalidArgumentError, match="device='cuda' needs an NVIDIA GPU"):
        hiersql.run(project)
    hiersql.run(project, device="cpu")
    assert device.get_device() == "cpu"


@pytest.mark.parametrize(
    ("option", "device_types", "example_count", "expected", "message"),
    [
        ("cuda", ["cuda", "gpu"], 10, {"device_type": "cuda"}, "on the GPU"),
        ("cuda", ["gpu"], 10, {"device_type": "gpu"}, "on the GPU"),
        ("cuda", [], 10, {}, "the installed build cannot use this GPU"),
        ("auto", ["cuda"], 10, {}, None),
        ("auto", ["cuda"], 10**8, {"device_type": "cuda"}, "on the GPU"),
        ("cpu", ["cuda"], 10**8, {}, None),
    ],
)
def test_lightgbm_device_follows_option_and_build_and_is_logged_once(
    set_gpu, caplog, option, device_types, example_count, expected, message
):
    set_gpu(True)
    device.set_device(option)
    lightgbm = FakeLightGBM(*device_types)
    caplog.clear()
    with caplog.at_level(logging.INFO, "hiersql"):
        with suppress_logging():
            lightgbm_device.get_device_params(lightgbm, example_count)
        assert [lightgbm_device.get_device_params(lightgbm, example_count) for _ in range(2)] == [
            expected
        ] * 2
    assert [message in line for line in caplog.messages] == ([True] if message else [])


@pytest.mark.costly
@pytest.mark.skipif(device.has_gpu(), reason="needs a machine without a GPU")
def test_build_lightgbm_params_with_unusable_gpu_keeps_cpu(set_gpu):
    set_gpu(True)
    device.set_device("cuda")
    assert "device_type" not in boosting.build_lightgbm_params({}, 0, 100)


@requires_torch
def test_select_torch_device_needs_cuda_build_and_many_rows(set_gpu, monkeypatch):
    import torch

    set_gpu(True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [sasrec_device.select_scoring_device(count) for count in (1, 10**6)] == ["cpu", "cuda"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert sasrec_device.select_torch_device() == "cpu"
    device.set_device("cuda")
    with pytest.raises(hiersql.InvalidArgumentError, match="needs a CUDA build of PyTorch"):
        sasrec_device.select_torch_device()
