"""Keeping a released run on a mixture of experts apart from today's, whose experts train."""

from typing import Any

from ftpipe.models.experts import may_have_experts
from ftpipe.models.stats import ModelStats
from ftpipe.runs.context import Context


def with_experts_keyed(spec: dict[str, Any], context: Context, stage: str) -> dict[str, Any]:
    """Return a key's settings. The released way keeps the released key, so it is the default that adds to it."""
    spec = {key: value for key, value in spec.items() if key != "method.legacy_experts"}
    method, model = context.config.method.build(), context.model
    if not method.has_adapter or not may_have_experts(model.config) or (stage == "base" and not method.quantizes_base):
        return spec
    differs = method.differs_from_legacy(ModelStats.of(model, context.config.model.trust_remote_code))
    return {**spec, "method.experts": "trained"} if differs else spec
