import pytest
from shapes import ODD_CONFIG, create_peaked_network

from d3gen.models.registry import Architecture


@pytest.fixture
def network():
    return create_peaked_network(Architecture.from_config(ODD_CONFIG | {"num_hidden_layers": 2}).model_config)
