"""An agent on the OpenAI Agents SDK, which runs the loop and calls the tool."""

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelSettings,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

set_tracing_disabled(True)


async def agent(record, base_url, api_key):
    echoes = []

    @function_tool
    def echo(times: int) -> str:
        """Say ho."""
        echoes.append(times)
        return "ho" * times

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = OpenAIChatCompletionsModel("gpt", client)
        helper = Agent("helper", instructions="Help.", tools=[echo], model=model, model_settings=ModelSettings())
        try:
            text = (await Runner.run(helper, record["prompt"], max_turns=3)).final_output
        except MaxTurnsExceeded:
            text = ""
    return sum(echoes) + len(text) / 100
