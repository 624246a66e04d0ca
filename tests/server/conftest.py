"""The official SDKs, for a module's own `served`."""

import anthropic
import openai
import pytest

from serving import KEY


@pytest.fixture
def gpt(served):
    with openai.OpenAI(base_url=f"{served.gateway}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def claude(served):
    options = {"base_url": served.gateway, "api_key": KEY, "max_retries": 0, "timeout": 60}
    with anthropic.Anthropic(**options) as client:
        yield client
