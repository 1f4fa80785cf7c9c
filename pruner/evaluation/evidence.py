"""Decides whether the dense model's figure means anything, and what else a goal must watch."""

from typing import NamedTuple

from pruner.evaluation.metric_choice import MetricOptions
from pruner.evaluation.metrics.base import Metric
from pruner.evaluation.metrics.classification import F1, Accuracy, RareAccuracy
from pruner.evaluation.metrics.perplexity import Perplexity
from pruner.evaluation.metrics.similarity import CentredError, Cosine, Error
from pruner.evaluation.scorer import Scorer
from pruner.reporting.comparison import RUINOUS_DROP, formatted

_CLEAR_LEAD = 0.2
"""A figure this share of the way from chance to perfect is not put down to luck."""
_CLEAR_STANDARD_ERRORS = 2.5
_MIN_RARE_DECISIONS = 10
_NEARLY_CONSTANT = 0.98
_MIN_SAMPLES_FOR_A_MEAN = 16


class Doubt(NamedTuple):
    """A reason why the dense model's figure says little."""

    message: str
    forbids_goal: bool


def doubt_about(scorer: Scorer, data: str) -> Doubt | None:
    """Return a doubt if the dense model does about as well as one that ignores its input.

    `data` names the samples in the message.
    """
    metric, dense = scorer.metric, scorer.dense.value

    def beside(blind_model: str, figure: float) -> str:
        return (
            f"the dense model's {metric.name} is only {formatted(metric.name, dense)} on {data}, "
            f"where {blind_model} gives {formatted(metric.name, figure)}"
        )

    if isinstance(metric, Perplexity):
        if not _only_guesses(metric, dense):
            return None
        # A causal model is watched by `agreement` instead; see `backup_metric`.
        return Doubt(beside("guessing", metric.vocabulary), forbids_goal=not metric.is_causal)
    baselines = metric.baselines() if metric.uses_labels else None
    if baselines is None:
        return None
    # No metric can be chosen for a further output, so its rare classes are left to `backup_metric`.
    if dense <= baselines.constant + 1e-9 and not scorer.output:
        is_classifier = isinstance(metric, Accuracy)
        constant = "always answering with the commonest label" if is_classifier else "guessing"
        return Doubt(beside(constant, baselines.constant), forbids_goal=True)
    lead = dense - baselines.chance
    if lead >= _CLEAR_LEAD * (1 - baselines.chance):
        return None
    may_be_luck = lead <= _CLEAR_STANDARD_ERRORS * scorer.dense_standard_error()
    return Doubt(beside("guessing", baselines.chance), forbids_goal=may_be_luck)


def backup_metric(scorer: Scorer, options: MetricOptions) -> tuple[str, Metric] | None:
    """Return a second metric and its subject, if a ruined model could score well on the first.

    That is so if nearly all right answers are the same, if a language model only guesses, if the
    outputs vary little about a large mean, or if labels of one class each hide a sigmoid's answers.
    """
    metric = scorer.metric
    if isinstance(metric, Perplexity):
        is_blind = metric.is_causal and _only_guesses(metric, scorer.dense.value)
        return ("the predicted tokens", options.build("agreement")) if is_blind else None
    if isinstance(metric, Error | Cosine) and scorer.dense.samples >= _MIN_SAMPLES_FOR_A_MEAN:
        centred = CentredError.if_offset(scorer.dense_summaries)
        return ("the output's variation about its mean", centred) if centred else None
    if scorer.output and not options.is_classifier and doubt_about(scorer, ""):
        return "the output values", options.build("error")  # Its labels may be no classes at all.
    if isinstance(metric, Accuracy) and options.says_yes_or_no and metric.reader.threshold is None:
        return "the rarer of yes and no", RareAccuracy(options.decision_reader(uses_labels=False))
    if not isinstance(metric, Accuracy) or isinstance(metric, F1):
        return None
    constant = metric.baselines().constant
    if constant < (1 - RUINOUS_DROP) * scorer.dense.value:
        return None
    if metric.rare_count >= _MIN_RARE_DECISIONS or (
        metric.rare_count and constant >= _NEARLY_CONSTANT and metric.uses_labels
    ):
        return "the rarer classes", RareAccuracy(metric.reader)
    if constant >= _NEARLY_CONSTANT and not metric.uses_labels:
        return "the output values", options.build("error")
    return None


def _only_guesses(metric: Perplexity, perplexity: float) -> bool:
    return perplexity > metric.vocabulary / 2
