"""Score the trained toy pair on its tasks, in transformers: python -m scripts.train_demo.evaluate"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import click
import torch
from transformers import AutoTokenizer, Gemma4AssistantForCausalLM, Gemma4ForCausalLM
from transformers.utils import ModelOutput

from g4export import demo
from scripts.train_demo import DEMO_FOLDER
from scripts.train_demo.tokenizer import encode


def accepted_drafts(
    assistant: Gemma4AssistantForCausalLM,
    target: Gemma4ForCausalLM,
    seen: ModelOutput,
    ids: list[int],
    n: int,
) -> int:
    """How many drafts in a row are right, in the round that starts from the token at position n."""
    caches = {kind: (k[:, :, :n], v[:, :, :n]) for kind, (k, v) in seen.shared_kv_states.items()}
    hidden = seen.hidden_states[-1][:, n - 1 : n]
    wanted = ids[n + 1 :][: assistant.generation_config.num_assistant_tokens]
    for accepted, token in enumerate(wanted):
        embedded = target.model.embed_tokens(torch.tensor([[ids[n + accepted]]]))
        draft = assistant(
            inputs_embeds=torch.cat([embedded, hidden], -1),
            position_ids=torch.tensor([[n]]),
            shared_kv_states=caches,
        )
        if draft.logits.argmax() != token:
            return accepted
        hidden = draft.last_hidden_state
    return len(wanted)


def load_target(folder: Path, bits: int | None = None) -> Gemma4ForCausalLM:
    """In float32. With `bits`, every matrix is rounded to the nearest level, in blocks of 32."""
    target = Gemma4ForCausalLM.from_pretrained(folder / "target", dtype=torch.float32).requires_grad_(False)
    if bits:
        for blocks in (weight.view(-1, 32) for weight in target.parameters() if weight.ndim > 1):
            step = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            blocks.copy_((blocks / step).round() * step)
    return target


def margin(target: Gemma4ForCausalLM, prompt: list[int], reply: list[int]) -> float:
    """The narrowest lead of a reply's token over any other. Above 0, greedy decoding writes the reply."""
    logits = target(torch.tensor([prompt + reply]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    wanted = torch.tensor(reply)[:, None]
    return (logits.gather(1, wanted)[:, 0] - logits.scatter(1, wanted, -torch.inf).amax(1)).min().item()


@torch.no_grad()
def rounds_of(
    assistant: Gemma4AssistantForCausalLM, target: Gemma4ForCausalLM, prompt: list[int], reply: list[int]
) -> Iterator[int]:
    """The drafts accepted in each round, for a reply that the target gets right."""
    ids, n = prompt + reply, len(prompt)
    seen = target(
        torch.tensor([ids]), use_cache=False, output_hidden_states=True, return_shared_kv_states=True
    )
    while n < len(ids) - 1:
        yield (accepted := accepted_drafts(assistant, target, seen, ids, n))
        n += accepted + 1


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path), default=DEMO_FOLDER)
def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder / "target")
    tasks = demo.tasks(folder)
    encoded = [encode(tokenizer, task) for task in tasks]
    for name, bits in {"INT4": 4, "INT8": 8, "Float": None}.items():  # the last also scores the assistant
        target = load_target(folder, bits)
        margins = [margin(target, *ids) for ids in encoded]
        wrong = Counter(task.kind for task, lead in zip(tasks, margins, strict=True) if lead <= 0)
        print(f"{name}: {len(tasks) - wrong.total()} of {len(tasks)} right; wrong: {dict(wrong)}")
        print(f"  logit margin of a reply: least {min(margins):.1f}, median {median(margins):.1f}")

    assistant = Gemma4AssistantForCausalLM.from_pretrained(folder / "assistant", dtype=torch.float32)
    right = [ids for ids, lead in zip(encoded, margins, strict=True) if lead > 0]
    if rounds := [accepted for ids in right for accepted in rounds_of(assistant, target, *ids)]:
        print(f"First drafts accepted: {1 - rounds.count(0) / len(rounds):.1%} of {len(rounds)} rounds")
        print(f"Drafts accepted in a round: {sum(rounds) / len(rounds):.2f}")


if __name__ == "__main__":
    main()
