"""The trained toy model, built once for a test process, and things that it can be asked."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import g4export
from g4export.runtime.text import Tokenizer

DEMO = Path(g4export.__file__).with_name("demo")
TOKENIZER = Tokenizer((DEMO / "target/tokenizer.json").read_text("utf-8"), bos_id=2)
TASKS = [json.loads(line) for line in (DEMO / "tasks.jsonl").read_text("utf-8").splitlines()]
VOCABULARY, WINDOW, CONTEXT = 1024, 32, 2048
STORY = "Tell me a story about a red fox and a key."
# Biases against every stop token, for a reply that goes on to the end of the context.
ENDLESS = {1: -100, 50: -100, 106: -100}
CAPITAL = {
    "type": "object",
    "properties": {"country": {"type": "string"}, "capital": {"type": "string"}},
    "required": ["country", "capital"],
    "additionalProperties": False,
}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


WEATHER = tool(
    "get_weather",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    description="Get the weather in a city.",
)


def ask(question):
    return [{"role": "user", "content": question}]


@cache
def toy_bundle():
    """Its chunks are small, so that its rings wrap within any conversation."""
    folder = Path(tempfile.mkdtemp(prefix="g4export-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    options = {"drafter": DEMO / "assistant", "max_context": CONTEXT, "prefill_chunk": 16}
    return g4export.build(DEMO / "target", folder / "toy", target="cpu", **options)
