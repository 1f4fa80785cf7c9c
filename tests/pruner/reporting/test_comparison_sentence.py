import pytest

from pruner.reporting.comparison import Comparison, Speedup


@pytest.mark.parametrize(
    ("figures", "more", "sentence"),
    [
        (
            ("accuracy", 0.906, 0.893, 0.0143),
            {"times_faster": 2.02, "times_smaller": 1.47, "drop_interval": (-0.002, 0.031)},
            "2.0 times as fast with 32% fewer parameters; "
            "accuracy 90.6% → 89.3% (down 1.3 points, a relative drop of 1.4%, "
            "95% interval -0.2% to 3.1%) on 872 held-out samples",
        ),
        (
            ("accuracy", 0.9, 0.91, -0.011),
            {"chosen_on_these": True, "times_faster": 1.25, "times_smaller": 500},
            "1.25 times as fast with 99.80% fewer parameters; "
            "accuracy 90.0% → 91.0% (no drop) on the 872 samples that the result was chosen on",
        ),
        (
            ("perplexity", 44.9, 67.5, 0.503),
            {"samples": 1},
            "perplexity 44.9 → 67.5 (a relative rise of 50.3%) on 1 held-out sample",
        ),
        (
            ("agreement", 1, 0.97, 0.03),
            {},
            "agreement with the dense model 97.0% (a relative drop of 3.0%) "
            "on 872 held-out samples",
        ),
        (
            ("cosine", 1, 0.907, 0.093),
            {},
            "mean cosine to the dense model's outputs 0.907 (a relative drop of 9.3%) "
            "on 872 held-out samples",
        ),
        (
            ("ndcg", 0.8, 0.8, 0),
            {"drop_interval": (-0.01, 0.02)},
            "ndcg 0.800 → 0.800 (no drop, 95% interval of the relative drop -1.0% to 2.0%) "
            "on 872 held-out samples",
        ),
        (("error", 0, 0.0123, 0.0123), {}, "relative output error 0.0123 on 872 held-out samples"),
        (
            ("f1", 0.5, 0.4999, 0.0002),
            {},
            "f1 0.500 → 0.500 (a relative drop of less than 0.1%) on 872 held-out samples",
        ),
    ],
)
def test_one_sentence_gives_the_gain_and_the_cost(figures, more, sentence):
    fields = dict(zip(("metric", "dense", "pruned", "drop"), figures, strict=True))
    assert str(Comparison(**{"samples": 872, **fields, **more})) == sentence


@pytest.mark.parametrize(
    ("speedup", "gain", "sentence"),
    [
        (
            Speedup(2.02, 32, None, 1),
            {"times_smaller": 2, "file_size": 98_000},
            "2.0 times as fast with 50% fewer parameters in a file of 98.0 kB "
            "(batches of 32, on 1 thread); {}",
        ),
        (
            Speedup(1.7, 73, 28, 2),
            {
                "times_smaller": 1.6,
                "baseline": "dense export",
                "file_size": 41_200_000,
                "export_times_faster": 4.6,
                "quantization_drop": 0.001,
            },
            "1.70 times as fast as the dense export with a file of 41.2 MB that is 38% smaller "
            "(batches of 73 × 28 tokens, on 2 threads); "
            "exporting alone is 4.6 times as fast as the original; {}",
        ),
        (
            Speedup(3, 8, None, None),
            {"baseline": "first model"},
            "3.0 times as fast as the first model as given (batches of 8, on a GPU); {}",
        ),
        (
            None,
            {"times_smaller": 0.8, "baseline": "dense export", "quantization_drop": 0.02},
            "a file that is 25% larger than the dense export; {}; "
            "int8 alone gives a relative drop of 2.0%",
        ),
    ],
)
def test_the_gain_names_its_baseline_and_its_conditions(speedup, gain, sentence):
    quality = Comparison(samples=9, metric="error", dense=0, pruned=0.03, drop=0.03)
    assert str(quality.with_gain(speedup, **gain)) == sentence.format(quality)
