import re

import pytest

from examples.training import conv3d_loop, conv_fit

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("error::pruner.PruningWarning")
@pytest.mark.parametrize(("example", "sparsity"), [(conv_fit, "80.0%"), (conv3d_loop, "75.0%")])
def test_an_example_prunes_and_still_classifies(example, sparsity, capsys):
    example.main()
    output = capsys.readouterr().out
    assert sparsity in output
    assert float(re.search(r"Test accuracy: (.*)%", output)[1]) > 90
