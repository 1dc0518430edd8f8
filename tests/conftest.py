import os

import pytest
from hypothesis import HealthCheck, settings

# Several CPU devices, for the sharding tests. JAX reads this when it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=["native", "safetensors"])
def path(request, tmp_path):
    """A place to save, once for each format that holds any state."""
    return tmp_path / {"native": "ckpt", "safetensors": "ckpt.safetensors"}[request.param]
