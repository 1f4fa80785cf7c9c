import pytest
from huggingface_hub import ModelCard

from pruner import Recipe, prune_checkpoint
from tests.pruner.formats.safetensors.samples import sample_tensors, save_shards

RESULTS = "model-index:\n- name: dense\n  results:\n\n  - metrics: [{value: 0.91}]\n"
TEXT = "# A model\n\nIt scores 91%.\n\n---\n\nmodel-index: is a key.\n"


@pytest.mark.parametrize(
    ("card", "metadata"),
    [
        (TEXT, {}),
        (f"---\nlicense: mit\n{RESULTS}---\n{TEXT}", {"license": "mit"}),
        (
            f"\ufeff---\n{RESULTS}license: mit\n---\n{TEXT}".replace("\n", "\r\n"),
            {"license": "mit"},
        ),
        ("---\nlicense: mit\n'model-index': []\n---\n" + TEXT, {"license": "mit"}),
        ('---\n{"license": "mit", "model-index": []}\n---\n' + TEXT, {"license": "mit"}),
    ],
    ids=["plain", "with results", "saved on Windows", "with a quoted key", "in JSON"],
)
def test_the_card_begins_with_what_was_removed(tmp_path, card, metadata):
    folder = save_shards(tmp_path / "in", sample_tensors()).parent
    (folder / "README.md").write_bytes(card.encode())
    report = prune_checkpoint(folder, tmp_path / "out", Recipe(sparsity=0.5))

    written = ModelCard((tmp_path / "out/README.md").read_text())
    note, _, rest = written.text.lstrip().partition("\n\n")
    assert note.startswith(f"> **This model was pruned.** {report.model_sparsity:.1%} of its")
    assert "quality was not measured" in note
    assert (rest, written.data.to_dict()) == (TEXT, metadata)
    assert (folder / "README.md").read_bytes() == card.encode()
