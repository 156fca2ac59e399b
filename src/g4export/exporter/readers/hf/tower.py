"""The vision tower in a folder of safetensors files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from g4export.config import IMAGE_BUDGETS, PATCH_PROJECTION, PLACE_TABLE, ModelConfig, TowerConfig
from g4export.exporter.checkpoint import Tower
from g4export.exporter.readers import files
from g4export.exporter.readers.fields import MAX_LAYERS, Fields
from g4export.exporter.readers.files import Tensor
from g4export.exporter.readers.hf.config import text_section
from g4export.exporter.readers.quantization import Quantization
from g4export.exporter.readers.tensor_table import hf_name
from g4export.exporter.readers.tower_tensors import (
    AUDIO_NOTE,
    check_tower,
    gather_tower,
    or_text_only,
    transposed,
)

_PREFIX = re.compile(
    r"(model\.)?(vision_tower|vision_embedder|embed_vision)\.(encoder\.|patch_embedder\.|multimodal_embedder\.)?"
)
_AUDIO = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")
_NAMES = {
    "input_proj": PATCH_PROJECTION,
    "patch_dense": PATCH_PROJECTION,
    "patch_dense.bias": "patch_bias",
    "position_embedding_table": PLACE_TABLE,
    "pos_embedding": PLACE_TABLE,
}


def is_vision(name: str) -> bool:
    return hf_name(name) is None and not _AUDIO.match(name)


def tower_name(name: str) -> str:
    name = _PREFIX.sub("", name, count=1).removesuffix(".weight")
    return _NAMES.get(name, name)


def read_hf_tower(
    folder: Path,
    settings: Fields,
    text: ModelConfig,
    quantization: Quantization,
    stored: Mapping[str, Tensor],
    text_only: bool,
) -> tuple[Tower | None, list[str]]:
    """The tower, if there is one to build, and notes on the tensors that are left out."""
    notes = [AUDIO_NOTE] * any(map(_AUDIO.match, stored))
    tensors = {key: tensor for key, tensor in stored.items() if is_vision(key)}
    if text_only:
        return None, notes
    if not names_tower(settings, text):
        why = "Gemma 3's is not supported" if text.family == "gemma3" else "config.json has no vision_config"
        return None, [f"The vision tower ({len(tensors)} tensors) is left out: {why}."] * bool(
            tensors
        ) + notes
    # Some conversions drop the tower and keep the projection that follows it.
    if all(tower_name(key).startswith("embedding_projection") for key in tensors):
        return None, [
            "config.json names a vision tower, but its weights are absent: only text is built.",
            *notes,
        ]
    with or_text_only():
        config = replace(parse_tower_config(settings, text), budget=_default_budget(folder))
        weights, _ = quantization.weights(tensors)
        for key in [key for key in weights if key.endswith("pos_embedding")]:
            places, hidden = config.places, config.hidden_size
            weights[key] = transposed(weights[key], (places, 2, hidden), (1, 0, 2), (2, places, hidden))
        return gather_tower(config, weights, tower_name), notes


def names_tower(settings: Fields, text: ModelConfig) -> bool:
    return text.family == "gemma4" and settings.has("vision_config")


def parse_tower_config(settings: Fields, text: ModelConfig) -> TowerConfig:
    """An omitted key means what it means to transformers."""
    vision, text_settings = settings.section("vision_config"), text_section(settings)
    unified = settings.text("model_type") == "gemma4_unified"
    attention = text_settings.values.get("use_bidirectional_attention", "vision" if unified else None)
    config = TowerConfig(
        output_size=text.hidden_size,
        hidden_size=vision.integer("mm_embed_dim", 3840) if unified else vision.integer("hidden_size", 768),
        patch_size=vision.integer("patch_size", 16, high=256),
        pooling=vision.integer("pooling_kernel_size", 3, high=16),
        places=vision.integer(*(("mm_posemb_size", 1120) if unified else ("position_embedding_size", 10240))),
        epsilon=vision.number("rms_norm_eps", 1e-6),
        two_way=attention == "vision" and text.has_sliding_layers,
        pad_id=text_settings.integer("pad_token_id", 0, low=0, high=text.vocab_size - 1),
    )
    if unified:
        return replace(config, patch_size=config.token_size, pooling=1)
    heads, rope = vision.integer("num_attention_heads", 12), vision.section("rope_parameters")
    vision.choice("num_key_value_heads", (heads,), 12)
    vision.choice("hidden_activation", (None, "gelu_pytorch_tanh", "gelu_new"))
    rope.choice("rope_type", (None, "default", "axial"))
    config = replace(
        config,
        layers=vision.integer("num_hidden_layers", 16, high=MAX_LAYERS),
        heads=heads,
        head_dim=vision.integer("head_dim", 64),
        mlp_width=vision.integer("intermediate_size", 3072),
        rope_theta=rope.number("rope_theta", 100, low=1),
        clipped=vision.flag("use_clipped_linears"),
        standardized=vision.flag("standardize"),
    )
    return check_tower(config, vision)


def _default_budget(folder: Path) -> int:
    processor = Fields({}, "")
    if files.is_listed(path := folder / "processor_config.json"):
        processor = files.read_json(path).section("image_processor")
    processor.choice("do_normalize", (None, False))
    return int(processor.choice("max_soft_tokens", IMAGE_BUDGETS, TowerConfig.budget))
