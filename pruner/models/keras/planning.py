"""Plans the pruning of a Keras model in memory."""

from collections.abc import Mapping
from dataclasses import replace

from pruner.models.keras.weights import ModelWeight
from pruner.recipes.plan import Plan, make_plan
from pruner.recipes.recipe import Recipe


def plan_model(recipe: Recipe, weights: Mapping[str, ModelWeight]) -> Plan:
    """Make the plan, and warn of what a file would not show: layers with a LoRA adapter."""
    plan = make_plan(recipe, [weight.info for weight in weights.values()])
    adapted = [
        f"{name} has a LoRA adapter, which keeps its effective kernel dense; merge it first"
        for name in plan.targets
        if getattr(weights[name].layer, "lora_enabled", False)
    ]
    return replace(plan, warnings=(*plan.warnings, *adapted))
