import re

import pytest

from examples import scan_segmentation

pytestmark = pytest.mark.slow


def test_both_networks_segment_a_small_scan(capsys):
    scan_segmentation.main(["--shape", "30", "27", "21", "--window=8", "--width=8", "--epochs=4"])
    lines = re.findall(
        r"(\w+): ([\d,]+) parameters, Dice ([\d.]+), [\d.]+ s", capsys.readouterr().out
    )
    sizes = {name: int(size.replace(",", "")) for name, size, _ in lines}
    scores = {name: float(score) for name, _, score in lines}
    assert sizes["Shrunk"] < sizes["Dense"] / 3
    assert scores["Dense"] > 0.7
    assert scores["Shrunk"] > 0.5
