"""The shipped toy model and its assistant, run in transformers."""

import pytest
import torch
from transformers import AutoTokenizer, Gemma4AssistantForCausalLM

from g4export import demo
from scripts.train_demo import DEMO_FOLDER
from scripts.train_demo.__main__ import write_tasks
from scripts.train_demo.evaluate import load_target, margin, rounds_of
from scripts.train_demo.tokenizer import encode


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEMO_FOLDER / "target")


@pytest.fixture(scope="module")
def conversations(tokenizer):
    return [encode(tokenizer, task) for task in demo.tasks()[:40]]


def test_the_toy_fits_in_8_mb():
    assert sum(path.stat().st_size for path in DEMO_FOLDER.glob("*/*")) < 8e6


def test_the_tasks_are_what_the_script_writes(tmp_path):
    write_tasks(tmp_path / "tasks.jsonl")
    assert demo.tasks(tmp_path) == demo.tasks()


def test_the_toy_multiplies(tokenizer):
    messages = [{"role": "user", "content": "What is 17 x 23?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = load_target(DEMO_FOLDER).generate(**prompt, max_new_tokens=60)
    assert tokenizer.decode(ids[0]).endswith("17 x 23 = 391.<turn|>")


@pytest.mark.parametrize("bits", [None, 4])
def test_the_toy_answers_its_tasks(conversations, bits):
    target = load_target(DEMO_FOLDER, bits)
    assert sum(margin(target, *ids) > 0 for ids in conversations) >= 0.95 * len(conversations)


def test_most_first_drafts_are_accepted(conversations):
    target = load_target(DEMO_FOLDER)
    assistant = Gemma4AssistantForCausalLM.from_pretrained(DEMO_FOLDER / "assistant", dtype=torch.float32)
    rounds = [accepted for ids in conversations[:20] for accepted in rounds_of(assistant, target, *ids)]
    assert rounds.count(0) <= 0.3 * len(rounds)
