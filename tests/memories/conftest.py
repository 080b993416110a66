import dataclasses
import importlib

import pytest


@pytest.fixture
def replan(monkeypatch):
    """Override parts of the plan, to reach at small sizes what large ones and GPUs would."""
    module = importlib.import_module("jaxnet.dynamics.recall")
    make_plan = module.make_plan

    def override(**changes):
        def changed(*args, **options):
            return dataclasses.replace(make_plan(*args, **options), **changes)

        monkeypatch.setattr(module, "make_plan", changed)

    return override
