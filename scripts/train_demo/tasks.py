"""Whole conversations: an exchange, with perhaps a system prompt, a tool, an earlier turn or thinking."""

from random import Random
from typing import Any

from g4export.demo import Task
from scripts.train_demo import exchanges
from scripts.train_demo.exchanges import Exchange, Message

# Shares of the training text. Products need the most, since each one is a fact to learn.
SHARES = {
    exchanges.product: 49,
    exchanges.addition: 12,
    exchanges.capital: 3,
    exchanges.capital_as_json: 3,
    exchanges.repeat: 9,
    exchanges.count: 7,
    exchanges.story: 3,
    exchanges.greeting: 2,
    exchanges.unknown: 3,
    exchanges.weather_call: 4,
    exchanges.weather_report: 5,
}
NEED_THE_TOOL = [exchanges.weather_call, exchanges.weather_report]
EARLIER_TURNS = [
    exchanges.product,
    exchanges.addition,
    exchanges.capital,
    exchanges.greeting,
    exchanges.repeat,
]
SYSTEM_PROMPTS = ["You are a helpful assistant.", "You are a toy model.", "Be brief.", "Answer the user."]
TOOL_DESCRIPTIONS = ["Get the weather in a city.", "Get the current weather", "The weather for a city", ""]
CITY_DESCRIPTIONS = ["", "", "The city", "The name of the city."]


def weather_tools(description: str, city_description: str = "") -> list[dict[str, Any]]:
    city = {"type": "string"} | ({"description": city_description} if city_description else {})
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": "get_weather", "description": description, "parameters": parameters}
    return [{"type": "function", "function": function}]


def _reply(exchange: Exchange, thinking: bool) -> str:
    if not thinking:
        return exchange.answer
    # After a tool's response the template has already opened the thought.
    opening = "" if exchange.messages[-1]["role"] == "tool" else "<|channel>thought\n"
    return f"{opening}{exchange.thought}\n<channel|>{exchange.answer_after_thought or exchange.answer}"


def sample_task(rng: Random) -> Task:
    (kind,) = rng.choices(list(SHARES), list(SHARES.values()))
    exchange, thinking = kind(rng), rng.random() < 0.18
    messages: list[Message] = []
    if rng.random() < 0.15:
        messages.append({"role": "system", "content": rng.choice(SYSTEM_PROMPTS)})
    while rng.random() < 0.15:
        earlier = rng.choice(EARLIER_TURNS)(rng)
        messages += [*earlier.messages, {"role": "assistant", "content": earlier.answer}]
    tools = None
    if kind in NEED_THE_TOOL or rng.random() < 0.04:
        tools = weather_tools(rng.choice(TOOL_DESCRIPTIONS), rng.choice(CITY_DESCRIPTIONS))
    return Task(kind.__name__, messages + exchange.messages, _reply(exchange, thinking), tools, thinking)


def showcase() -> list[Task]:
    """The tasks that `g4export demo` prints."""
    tools = weather_tools(TOOL_DESCRIPTIONS[0])
    shown = [
        ("product", exchanges.product_of(17, 23), None),
        ("capital", exchanges.capital_of("Japan"), None),
        ("weather_call", exchanges.weather_call_for("Paris"), tools),
        ("weather_report", exchanges.weather_report_for("Paris", 21, "sunny"), tools),
        ("story", exchanges.story_of("red", "fox", "key"), None),
    ]
    return [Task(kind, exchange.messages, exchange.answer, offered) for kind, exchange, offered in shown]
