import numpy as np
import pytest
from safetensors.numpy import save_file

from pruner.cli import main


def run(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    return exit.value.code


def test_pack_then_unpack(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file({"w": np.kron(np.eye(50), np.ones((4, 4)))}, "in.safetensors")
    assert run("pack", "in.safetensors", "[packed]") == 0
    assert "Wrote [packed]: 7.2 kB, 2.3% of the original 320.1 kB" in capsys.readouterr().out

    (tmp_path / "out.safetensors").write_text("old")
    assert run("unpack", "[packed]", "out.safetensors") == 1
    assert "--force" in capsys.readouterr().err
    assert run("unpack", "[packed]", "out.safetensors", "--force") == 0
    assert (tmp_path / "out.safetensors").read_bytes() == (tmp_path / "in.safetensors").read_bytes()


@pytest.mark.parametrize("command", ["pack", "unpack"])
def test_a_missing_input_is_named(tmp_path, capsys, command):
    assert run(command, str(tmp_path / "absent"), str(tmp_path / "out")) == 1
    assert "absent" in capsys.readouterr().err
