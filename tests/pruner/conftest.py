import pytest


@pytest.fixture
def times_by_size(monkeypatch):
    """Replaces the clock with a table: a fixed cost, and a price for each parameter."""

    def time_in_turns(models, batches, seconds=None):
        return [300 + model.parameters for model in models]

    monkeypatch.setattr("pruner.evaluation.timing.time_in_turns", time_in_turns)
