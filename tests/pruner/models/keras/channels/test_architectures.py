"""Real architectures. The benchmark has the rest, which are slow to build."""

import pytest

from benchmarks.shrink_architectures import measure

pytestmark = pytest.mark.slow


def test_half_of_the_units_take_40_percent_of_the_parameters_and_stock_keras_loads_it(tmp_path):
    for result in measure(["MobileNetV3Small", "UNet3D", "Transformer"], tmp_path).values():
        assert result["after"] < 0.6 * result["before"]
        assert result["error"] < 1e-3
        assert result["reloaded"] < 1e-3
