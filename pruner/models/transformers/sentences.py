"""Lets sentence-transformers encode the texts of its folders and pool any token vectors."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from pruner.errors import PrunerError
from pruner.models.transformers.arguments import Arguments
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.network import BUILT_IN_IMPLEMENTATIONS
from pruner.models.transformers.tensors import device, to_numpy

_TRIAL_TEXT = "A short sentence, to check the model on."


class SentenceModules(torch.nn.Module):
    """All of a `SentenceTransformer` or `CrossEncoder` but the weights that the network holds."""

    def __init__(self, loaded: Any) -> None:
        super().__init__()
        transformer, *further = loaded
        self.further = torch.nn.Sequential(*further).requires_grad_(False).to(device()).eval()
        self.encoder_class = type(transformer.model)
        self.tokenizer = loaded.tokenizer
        self._preprocess, self._size = transformer.preprocess, getattr(loaded, "truncate_dim", None)
        self.prompt = loaded.prompts.get(loaded.default_prompt_name)

        self.embeds = hasattr(loaded, "encode")
        """If not, it is a `CrossEncoder`, whose model gives the scores by itself."""
        trial = [_TRIAL_TEXT if self.embeds else (_TRIAL_TEXT, _TRIAL_TEXT)]
        run = loaded.encode if self.embeds else partial(loaded.predict, activation_fn=lambda x: x)
        self.trial_output = run(trial, show_progress_bar=False).reshape(1, -1)
        """What the library itself gives for `trial_inputs`."""
        features = self._preprocess(trial, prompt=self.prompt)
        self.trial_inputs = {k: to_numpy(x) for k, x in features.items() if torch.is_tensor(x)}
        self._constants = {k: x for k, x in features.items() if not torch.is_tensor(x)}
        """The features that are the same for every text, such as the length of the prompt."""
        self._output = transformer.modality_config[features["modality"]]["method_output_name"]
        self._feature = transformer.module_output_name
        transformer.model.to("meta")

    def encode_text(self, text: Any, most_tokens: int | None) -> dict[str, list[int]]:
        """Tokenize a text, a pair or a chat, with the folder's default prompt and chat template."""
        with calling_transformers("sentence-transformers cannot encode a sample"):
            features = self._preprocess([text], prompt=self.prompt, max_length=most_tokens)
        real = features["attention_mask"][0].bool()
        return {key: x[0, real].tolist() for key, x in features.items() if torch.is_tensor(x)}

    def forward(self, result: Any, arguments: Arguments) -> torch.Tensor:
        """Return the embeddings, `[samples, size]`, from what the encoder returned."""
        vectors = result
        for key in [self._output] if isinstance(self._output, str) else self._output:
            vectors = vectors[key]
        features = {**arguments, **self._constants, self._feature: vectors}
        if "hidden_states" in result:
            features["all_layer_embeddings"] = result["hidden_states"]
        return self.further(features)["sentence_embedding"][:, : self._size]


def load_sentence_modules(folder: Path) -> SentenceModules | None:
    """Return None unless sentence-transformers does more with the folder than run its model."""
    if not (folder / "modules.json").is_file():
        _check_is_no_module(folder.absolute())
        return None
    with calling_transformers(f"sentence-transformers cannot load {folder}"):
        first, *further = _json(folder / "modules.json")
        settings = _json(folder / "config_sentence_transformers.json")
        kind = settings.get("model_type") or "SentenceTransformer"
        if not (further or settings.get("default_prompt_name") or kind == "CrossEncoder"):
            return None
        _check_runnable(folder, kind, first, further)
        import sentence_transformers  # It is slow to import.

        loaded = getattr(sentence_transformers, kind)(
            str(folder),
            device="cpu",
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"dtype": torch.float32, "use_safetensors": True, "use_kernels": False},
            config_kwargs=dict(BUILT_IN_IMPLEMENTATIONS),
        )
        return SentenceModules(loaded)


def _check_is_no_module(folder: Path) -> None:
    """Early versions kept the encoder in a subfolder, which by itself would be pooled otherwise."""
    if folder.name.startswith("0_") and (folder.parent / "modules.json").is_file():
        raise PrunerError(
            f"{folder} is only the first module of a sentence-transformers model. Load "
            f"{folder.parent} with that library and save it again, and give the new folder"
        )


def _check_runnable(folder: Path, kind: str, first: Any, further: list[Any]) -> None:
    if kind != "SentenceTransformer" and (kind != "CrossEncoder" or further):
        raise PrunerError(
            f"{folder} is a sentence-transformers {kind} whose modules "
            "cannot be run here. Pruning by magnitude without data does not run the model"
        )
    if first["path"] not in ("", "."):
        raise PrunerError(f"the first module of {folder} is not the model beside its config.json")
    for module_folder in (folder / module["path"] for module in further):
        for pickle in module_folder.rglob("pytorch_model.bin"):
            if not pickle.with_name("model.safetensors").is_file():
                raise PrunerError(
                    f"{pickle.parent} has no model.safetensors, and a pickle is never opened"
                )
    if not find_spec("sentence_transformers"):
        raise PrunerError(f"to run {folder}, first run: pip install sentence-transformers")


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
