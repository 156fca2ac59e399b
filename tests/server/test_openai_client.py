"""The official client, against `g4export serve` in a process of its own."""

import json
import math
import re
import signal
from pathlib import Path

import openai
import pydantic
import pytest
from chat.toy import ENDLESS, STORY, TOKENIZER, WEATHER, ask, toy_bundle
from server.serving import serving

PRODUCT = ask("What is 17 x 23?")


@pytest.fixture(scope="module")
def client():
    with serving(toy_bundle()) as (_, connected):
        yield connected


def chat(client, messages, **options):
    return client.chat.completions.create(model="toy", messages=messages, **options)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("toy").id] == ["toy"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_plain_and_streamed_replies_agree(client):
    whole = chat(client, PRODUCT)
    *chunks, last = chat(client, PRODUCT, stream=True, stream_options={"include_usage": True})
    text = whole.choices[0].message.content
    assert text.endswith("17 x 23 = 391.") and len(chunks) > 4
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(TOKENIZER.encode(text)) - 1
    assert last.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    for reply in (whole, *chunks, last):  # the client itself does not check the types
        type(reply).model_validate(reply.to_dict())


def test_reuse_is_reported(client):
    usage = [chat(client, ask(STORY * 3), max_tokens=1).usage for _ in range(2)][1]
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}}]
)
def test_thinking_comes_apart(client, switch):
    message = chat(client, PRODUCT, extra_body=switch).choices[0].message
    assert (message.content, message.reasoning_content[-7:]) == ("17 x 23 = 391.", "so 391.")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_is_called_and_its_result_is_used(client, streamed):
    messages = ask("What is the weather in Oslo?")
    if streamed:
        with client.chat.completions.stream(model="toy", messages=messages, tools=[WEATHER]) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = chat(client, messages, tools=[WEATHER]).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature": 3, "sky": "rainy"}'}
    answer = chat(client, [*messages, choice.message, result], tools=[WEATHER])
    assert answer.choices[0].message.content == "It is 3 degrees and rainy in Oslo."


def test_a_call_can_be_required(client):
    assert not chat(client, ask("Hi"), tools=[WEATHER]).choices[0].message.tool_calls
    assert chat(client, ask("Hi"), tools=[WEATHER], tool_choice="required").choices[0].message.tool_calls


def test_json_replies(client):
    class Capital(pydantic.BaseModel):
        country: str
        capital: str

    messages = ask("Give the capital of Japan as JSON.")
    reply = client.chat.completions.parse(model="toy", messages=messages, response_format=Capital)
    assert reply.choices[0].message.parsed == Capital(country="Japan", capital="Tokyo")
    forced = chat(client, ask("Hi"), response_format={"type": "json_object"}, max_tokens=3)
    assert forced.choices[0].message.content.startswith("{")


def test_limits_stops_and_logprobs(client):
    (cut,) = chat(client, PRODUCT, max_completion_tokens=4, logprobs=True, top_logprobs=2).choices
    assert cut.finish_reason == "length" and len(cut.logprobs.content) == 4
    assert b"".join(bytes(entry.bytes) for entry in cut.logprobs.content).decode() == cut.message.content
    for entry in cut.logprobs.content:
        assert entry.top_logprobs[0].token == entry.token and 0.5 < math.exp(entry.logprob) <= 1
    assert chat(client, PRODUCT, stop=[" ="]).choices[0].message.content == "17 x 20"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_raw_completions(client):
    prompt = "<|turn>user\nWhat is 3 + 4?<turn|>\n<|turn>model\n"
    for form in (prompt, [prompt], TOKENIZER.encode(prompt)):
        (choice,) = client.completions.create(model="toy", prompt=form, logprobs=1).choices
        assert choice.text == "".join(choice.logprobs.tokens) == "3 + 4 = 7."
    chunks = client.completions.create(model="toy", prompt=prompt, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "3 + 4 = 7."


@pytest.mark.parametrize("stream", [False, True])
def test_errors_reach_the_client(client, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, ask("word " * 3000), stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="another"), PRODUCT, stream=stream)


def test_the_opening_example_in_the_docs_runs(client, capsys, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/server.md").read_text("utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    monkeypatch.setattr(openai, "OpenAI", lambda base_url, api_key: client)
    exec(example, {})
    assert "391" in capsys.readouterr().out


def test_sigterm_lets_running_and_waiting_requests_finish():
    with serving(toy_bundle()) as (process, client):
        options = {"stream": True, "max_tokens": 300, "logit_bias": ENDLESS}
        streams = [chat(client, ask(STORY), **options) for _ in range(2)]
        process.send_signal(signal.SIGTERM)
        assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 2
        assert process.wait(60) == 0
