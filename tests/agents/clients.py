"""Runs one agent library's tool loop against a server, with its default settings.

`python clients.py LIBRARY URL MODEL` prints a line of JSON for each way that it was run.
"""

import asyncio
import json
import sys

from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"
library, url, model = sys.argv[1:]
asked = []


class Report(BaseModel):
    city: str
    celsius: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "Snow, -7 degrees."


def show(way, answer):
    answer = answer.model_dump() if isinstance(answer, BaseModel) else answer
    print(json.dumps({"way": way, "asked": asked, "answer": answer}), flush=True)
    asked.clear()


async def agents_sdk():
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=url, api_key="none")
    for route in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        tools = [agents.function_tool(get_weather)]
        agent = agents.Agent("a", instructions="Be brief.", model=route(model, client), tools=tools)
        show(route.__name__, (await agents.Runner.run(agent, QUESTION)).final_output)
        run = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in run.stream_events():
            pass
        show(f"{route.__name__} streamed", run.final_output)
        typed = await agents.Runner.run(agent.clone(output_type=Report), QUESTION)
        show(f"{route.__name__} typed", typed.final_output)


async def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    for route in (OpenAIChatModel, OpenAIResponsesModel):
        served = route(model, provider=OpenAIProvider(base_url=url, api_key="none"))
        agent = Agent(served, tools=[get_weather])
        show(route.__name__, (await agent.run(QUESTION)).output)
        async with agent.run_stream(QUESTION) as run:
            show(f"{route.__name__} streamed", await run.get_output())
        show(f"{route.__name__} typed", (await agent.run(QUESTION, output_type=Report)).output)


async def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    for way, more in (("chat", {}), ("responses", {"use_responses_api": True})):
        served = ChatOpenAI(model=model, base_url=url, api_key="none", **more)
        agent = create_agent(served, tools=[get_weather])
        given = {"messages": [{"role": "user", "content": QUESTION}]}
        show(way, agent.invoke(given)["messages"][-1].text)
        chunks = [chunk for chunk, _ in agent.stream(given, stream_mode="messages")]
        show(f"{way} streamed", "".join(chunk.text for chunk in chunks if chunk.type != "tool"))


async def instructor():
    import instructor
    from openai import OpenAI
    from pydantic import field_validator

    class Checked(Report):
        """Refuses its first value, so that the call and the complaint are sent back."""

        @field_validator("city")
        @classmethod
        def _second_time(cls, city):
            if not asked:
                asked.append(city)
                raise ValueError("Try again.")
            return city

    client = instructor.from_openai(OpenAI(base_url=url, api_key="none")).chat.completions
    request = {"model": model, "messages": [{"role": "user", "content": QUESTION}]}
    show("retried typed", client.create(response_model=Checked, **request))
    show("streamed typed", list(client.create_partial(response_model=Report, **request))[-1])


async def anthropic():
    import anthropic

    client = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="none")
    tool = anthropic.beta_tool(get_weather)
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": model, "max_tokens": 1000, "messages": messages}
    for stream in (False, True):
        runner = client.beta.messages.tool_runner(**request, tools=[tool], stream=stream)
        show(f"runner, stream={stream}", runner.until_done().content[-1].text)

    request["tools"] = [tool.to_dict()]
    counted = client.messages.count_tokens(model=model, messages=messages, tools=request["tools"])
    with client.messages.stream(**request) as stream:
        first = stream.get_final_message()
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == counted.input_tokens
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    show("by hand", client.messages.create(**request).content[-1].text)


asyncio.run(globals()[library]())
