import json
from pathlib import Path

import jsonschema
import pytest

from pruner import PrunerError, PruningWarning, Recipe
from pruner.recipes.yaml_file import read_yaml

ROOT = Path(__file__).parents[3]
SHIPPED = sorted([*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/**/*.yaml")])
CLEAN = """\
sparsity: 0.333
block: [4, 4]
pooling: max
balanced: true
rules:
  - match: "café/*"
    pattern: "2:4"
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "r.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Recipe.from_yaml(path)

    return load


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN,
        CLEAN.replace("0.333", "33.3%"),
        CLEAN.replace("0.333", "33.3 %"),
        CLEAN.replace("0.333", ".333"),
        CLEAN.replace("0.333", "'0.333'"),
        CLEAN.replace("[4, 4]", "4x4"),
        CLEAN.replace("[4, 4]", "4 × 4"),
        CLEAN.replace("[4, 4]", "4, 4"),
        CLEAN.replace("max", "MAX"),
        CLEAN.replace("true", "yes"),
        CLEAN.replace('"2:4"', "2:4"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN + "schedule:\nlayout:\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_recipes_as_people_type_them(load, typed):
    rules = [{"match": ["café/*"], "pattern": "2:4"}]
    expected = Recipe(sparsity=0.333, block=(4, 4), pooling="max", balanced=True, rules=rules)
    assert load(typed) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sparsty: 0.8", "unknown key 'sparsty'; did you mean 'sparsity'?"),
        ("rules: [{match: a, skp: true}]", "rules[0]: unknown key 'skp'; did you mean 'skip'?"),
        ("sparsity: 0.8\nsparsity: 0.5", 'line 2: repeated key "sparsity"'),
        ("sparsity: 80", "sparsity: must be between 0 and 1, got 80; write 0.8 or 80%"),
        ("sparsity: 180%", "sparsity: must be between 0% and 100%"),
        ("sparsity: .nan", "sparsity: "),
        ("sparsity: true", "sparsity: expected a number"),
        ("threshold: -1", "threshold: Input should be greater than or equal to 0"),
        ("pooling: maen", "pooling: unknown value 'maen'; did you mean 'mean'?"),
        ("block: 4", "block: expected [inputs, outputs]"),
        ("block: [0, 4]", "block: sizes must be positive"),
        ("block: [4, 2.5]", "block[1]: "),
        ("pattern: 4:2", "pattern: kept:group needs"),
        ("%YAML 1.1\n---\npattern: 2:4", "such as '2:4', got 124"),
        ("layout: hwio", "layout: expected a letter per axis"),
        ("sparsity: 0.5\npattern: 2:4", "sparsity and pattern exclude each other"),
        ("pattern: 2:4\nallocation: erk", "needs a top-level sparsity"),
        ("rules: [{match: a, skip: true, sparsity: 0.5}]", "cannot also set sparsity"),
        ("rules: [{skip: true}]", "rules[0].match: Field required"),
        ("rules:\n  - match: *dense*", "needs quotes"),
        ("rules:\n\t- match: a", "not a tab"),
        ("sparsity:0.8", "expected `key: value` lines"),
        ("sparsity: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("rules:\n  - match: a\n    skip:", "rules[0]: skip has no value"),
        ("sparsity:\xa00.8\nblock: 4x4", "no-break spaces"),
        ("# nothing", "empty"),
        pytest.param(CLEAN.encode("cp1252"), "not YAML in UTF-8", id="cp1252"),
        pytest.param("#" * 300_000, "too large", id="huge"),
        pytest.param("- " * 5000 + "a", "nested too deeply", id="deep"),
        pytest.param(
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(18)),
            "aliases are expanded",
            id="aliases",
        ),
        ("balanced: !!bool maybe", "not YAML"),
        ("%YAML 1.3\n---\nsparsity: 0.5", "not YAML"),
        ('layout: "\\UFFFFFFFF"', "not YAML"),
    ],
)
def test_errors_name_the_file_the_key_and_the_remedy(load, content, message):
    with pytest.raises(PrunerError, match=r"r\.yaml") as error:
        load(content)
    assert message in str(error.value)


def test_input_and_calibration_are_relative_to_the_recipe_but_output_is_not(load, tmp_path):
    recipe = load("input: m.keras\noutput: o.keras\ncalibration: {data: s.npz}")
    assert recipe.input == str(tmp_path / "m.keras")
    assert recipe.calibration.data == str(tmp_path / "s.npz")
    assert recipe.output == "o.keras"
    assert load("input: hf://org/name").input == "hf://org/name"


def test_the_schema_file_is_current():
    stored = json.loads((ROOT / "configs/recipe.schema.json").read_text())
    assert stored == Recipe.model_json_schema(), "run `make schema`"


@pytest.mark.slow
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_recipes_fit_the_schema_and_survive_a_round_trip(path):
    jsonschema.validate(read_yaml(path), Recipe.model_json_schema())
    recipe = Recipe.from_yaml(path)
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe


def test_a_bare_calibration_path_is_told_its_key():
    with pytest.raises(ValueError, match=r"calibration: \{data: samples\.npz\}"):
        Recipe(sparsity=0.5, calibration="samples.npz")


@pytest.mark.parametrize("key", ["calibration", "evaluation", "goal", "recover"])
def test_a_key_that_was_left_empty_is_pointed_out(key, tmp_path):
    (tmp_path / "r.yaml").write_text(f"shrink: 0.5\n{key}:\n")
    with pytest.warns(PruningWarning, match=f"{key} is empty, so it does nothing"):
        assert getattr(Recipe.from_yaml(tmp_path / "r.yaml"), key) is None


def test_a_speedup_is_a_ratio_that_may_end_in_x():
    for text in ("2.5x", "2.5 X", "2.5×"):
        assert Recipe(shrink="auto", goal={"speedup": text}).goal.speedup == 2.5
    with pytest.raises(ValueError, match="give a ratio"):
        Recipe(shrink="auto", goal={"speedup": "30%"})
