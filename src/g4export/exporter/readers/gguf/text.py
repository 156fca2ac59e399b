"""The tokenizer and generation defaults in a GGUF file's metadata."""

from __future__ import annotations

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from g4export.config import GenerationConfig
from g4export.exporter.readers.fields import Fields
from g4export.exporter.readers.stop_tokens import stop_ids, token_ids

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_KEY = "tokenizer.ggml."
_MAX_PIECE = 256  # longer tokens are never the product of a merge


def gguf_tokenizer(metadata: Fields) -> Tokenizer | None:
    """The same ids as the model's own tokenizer.json gives. It adds no BOS."""
    if not metadata.has(_KEY + "tokens"):
        return None
    metadata.choice(_KEY + "model", ("gemma4", "llama"))
    metadata.choice(_KEY + "add_space_prefix", (None, False))
    tokens = [token.replace(" ", _SPACE) for token in metadata.items(_KEY + "tokens", str)]
    kinds = _for_each_token(metadata, "token_type", int, len(tokens))
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens)))}
    sentencepiece = not metadata.has(_KEY + "merges")
    if sentencepiece:
        merges = _merges_by_score(vocabulary, kinds, _for_each_token(metadata, "scores", float, len(tokens)))
    else:
        merges = [merge.partition(" ")[::2] for merge in metadata.items(_KEY + "merges", str)]
    for left, right in merges:
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            metadata.refuse(f"its tokenizer merges {left[:40]!r} and {right[:40]!r}, but lacks their tokens")
    unknown = "<unk>" if "<unk>" in vocabulary else None
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    # Gemma 4's user-defined tokens are markers. Gemma 3's are ordinary text, such as newlines and HTML tags.
    tokenizer.add_tokens(
        [
            AddedToken(
                token, normalized=False, special=not (sentencepiece and kind == TokenType.USER_DEFINED)
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer


def _for_each_token(metadata: Fields, key: str, kind: type, count: int) -> list:
    values = metadata.items(_KEY + key, kind)
    if len(values) != count:
        metadata.refuse(f"{_KEY}{key} has {len(values)} entries for {count} tokens")
    return values


def _merges_by_score(
    vocabulary: dict[str, int], kinds: list[int], scores: list[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored token, so each split is a merge."""
    ranked = []
    for token, index in vocabulary.items():
        # SentencePiece gives user-defined tokens the best score, which the converter overwrites.
        score = 0 if kinds[index] == TokenType.USER_DEFINED else scores[index]
        for cut in range(1, len(token) if len(token) <= _MAX_PIECE else 0):
            if (left := token[:cut]) in vocabulary and (right := token[cut:]) in vocabulary:
                ranked.append((-score, -cut, -len(right), index, left, right))
    return [merge[-2:] for merge in sorted(ranked)]


def gguf_generation(metadata: Fields, vocab_size: int, tokenizer: Tokenizer | None) -> GenerationConfig:
    id_of = tokenizer.token_to_id if tokenizer else lambda _: None

    def ids(*keys: str) -> list[int]:
        return [token for key in keys for token in token_ids(metadata, _KEY + key, vocab_size)]

    # A converter stores sampling settings only for a model that samples.
    samples = any(key.startswith("general.sampling.") for key in metadata.values)
    return GenerationConfig(
        bos_id=next(iter(ids("bos_token_id")), id_of("<bos>")),
        stop_ids=stop_ids(ids("eos_token_id", "eos_token_ids", "eot_token_id"), id_of),
        suppressed_ids=tuple(ids("suppress_tokens")),
        temperature=metadata.number("general.sampling.temp", float(samples)),
        top_k=max(0, metadata.integer("general.sampling.top_k", 0, low=-1)),
        top_p=metadata.number("general.sampling.top_p", 1, high=1),
        min_p=metadata.number("general.sampling.min_p", 0, high=1),
    )
