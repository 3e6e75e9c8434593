import pytest
import torch
from safetensors.torch import save_file

from ampsuite.diagnose.checkpoints.inspection import inspect_checkpoint


@pytest.fixture
def trained():
    """A healthy checkpoint of a real run, as a dict to spoil."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in model])
    model(torch.randn(6, 4)).square().mean().backward()
    optimizer.step()
    scaler = {
        "scale": 1024.0,
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": 2000,
        "_growth_tracker": 17,
    }
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scaler": scaler}


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="checkpoint.pt", legacy=False, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(contents, tmp_path / name, _use_new_zipfile_serialization=not legacy, **options)
        return tmp_path / name

    return save


@pytest.fixture
def causes(saved):
    def find(contents, **options):
        return [each.cause for each in inspect_checkpoint(saved(contents), **options).findings]

    return find


@pytest.fixture
def saved_safely(tmp_path):
    def save(tensors, name="model.safetensors"):
        save_file(tensors, tmp_path / name, metadata={"format": "pt"})
        return tmp_path / name

    return save
