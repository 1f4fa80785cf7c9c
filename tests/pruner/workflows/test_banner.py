import os
import subprocess
import sys

import pytest

from pruner.workflows.process import set_tensorflow_defaults

pytestmark = pytest.mark.slow


def test_the_choice_of_kernels_is_left_to_tensorflow(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    set_tensorflow_defaults()
    assert "TF_CPP_MIN_LOG_LEVEL" in os.environ
    assert "TF_ENABLE_ONEDNN_OPTS" not in os.environ


def test_importing_tensorflow_with_onednn_prints_nothing():
    code = (
        "from pruner.workflows.process import set_tensorflow_defaults; set_tensorflow_defaults(); "
        "import os, tensorflow; os.write(2, b'still open')"
    )
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"still open")
