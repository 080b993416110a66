import dataclasses
import importlib

import pytest

from jaxnet.memories.engine.event_plan import EventPlan, event_layout

RECALL = importlib.import_module("jaxnet.memories.recall")


@pytest.fixture
def replan(monkeypatch):
    """Use block sweeps, laid out to reach at small sizes what large ones and GPUs would."""
    make_plan = RECALL.make_plan

    def override(**changes):
        def changed(*args, **options):
            return dataclasses.replace(make_plan(*args, **options), **changes)

        monkeypatch.setattr(RECALL, "make_plan", changed)
        monkeypatch.setattr(RECALL, "plan_events", lambda *_: None)

    return override


@pytest.fixture
def by_events(monkeypatch):
    """Use event-driven sweeps, after so many block sweeps, whatever they cost."""

    def override(block_sweeps=0, batch=5):
        def plan_events(costs, trials, update, limit):
            layout = event_layout(costs, trials, update)
            return EventPlan(dataclasses.replace(layout, stages=((batch, batch),)), block_sweeps)

        monkeypatch.setattr(RECALL, "plan_events", plan_events)

    return override
