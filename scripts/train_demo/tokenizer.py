"""A small BPE in Gemma's style, with Gemma 4's markers at their published ids."""

import json
import re
import string
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import GemmaTokenizer

from g4export.demo import Task

VOCAB_SIZE = 1024
MARKERS = {
    "<pad>": 0,
    "<eos>": 1,
    "<bos>": 2,
    "<unk>": 3,
    "<mask>": 4,
    "<|tool>": 46,
    "<tool|>": 47,
    "<|tool_call>": 48,
    "<tool_call|>": 49,
    "<|tool_response>": 50,
    "<tool_response|>": 51,
    '<|"|>': 52,
    "<|think|>": 98,
    "<|channel>": 100,
    "<channel|>": 101,
    "<|turn>": 105,
    "<turn|>": 106,
}
STOP_IDS = [MARKERS[marker] for marker in ("<eos>", "<turn|>", "<|tool_response>")]
FIXED_IDS = MARKERS | {"\n": 107} | {f"<0x{byte:02X}>": 108 + byte for byte in range(256)}
SPACE = "\u2581"


def _chat_tokenizer(vocab: dict[str, int], merges: list[tuple[str, str]]) -> GemmaTokenizer:
    return GemmaTokenizer(
        vocab=vocab,
        merges=merges,
        extra_special_tokens=[marker for marker in MARKERS if "|" in marker],
        chat_template=Path(__file__).with_name("chat_template.jinja").read_text(),
    )


def render_prompt(tokenizer: GemmaTokenizer, task: Task) -> str:
    return tokenizer.apply_chat_template(
        task.messages,
        tools=task.tools,
        enable_thinking=task.enable_thinking,
        add_generation_prompt=True,
        tokenize=False,
    )


def encode(tokenizer: GemmaTokenizer, task: Task) -> tuple[list[int], list[int]]:
    """The ids of the prompt, and those of the reply with its stop token."""
    stop = "<|tool_response>" if task.reply.endswith("<tool_call|>") else "<turn|>"
    backend = tokenizer.backend_tokenizer
    return backend.encode(render_prompt(tokenizer, task)).ids, backend.encode(task.reply + stop).ids


def train_tokenizer(tasks: Iterable[Task]) -> GemmaTokenizer:
    renderer = _chat_tokenizer(FIXED_IDS, [])
    unmergeable = re.compile("|".join(re.escape(token) for token in [*MARKERS, "\n"]))
    texts = (text for task in tasks for text in unmergeable.split(render_prompt(renderer, task) + task.reply))

    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", SPACE)
    # No merge crosses a word or touches a digit, so the finished tokenizer needs no such rule.
    words = Regex(rf"{SPACE}?[A-Za-z_]+|\d|{SPACE}?[^A-Za-z_\d{SPACE}]+")
    learner.pre_tokenizer = pre_tokenizers.Split(words, "isolated")
    free_ids = sorted(set(range(VOCAB_SIZE)) - set(FIXED_IDS.values()))
    alphabet = list(string.ascii_letters + string.digits + string.punctuation)
    trainer = trainers.BpeTrainer(vocab_size=len(free_ids), initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(texts, trainer)

    learned = json.loads(learner.to_str())["model"]
    pieces = sorted(learned["vocab"], key=learned["vocab"].get)
    vocab = FIXED_IDS | dict(zip(pieces, free_ids, strict=True))
    return _chat_tokenizer(vocab, [tuple(pair) for pair in learned["merges"]])
