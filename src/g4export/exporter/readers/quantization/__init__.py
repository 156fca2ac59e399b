"""Which library quantized a safetensors checkpoint, and its weights whichever it was."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from g4export.exporter.readers import files
from g4export.exporter.readers.fields import Fields
from g4export.exporter.readers.files import Tensor
from g4export.exporter.readers.hf.config import text_section
from g4export.exporter.readers.quantization.compressed_tensors import compressed_tensors_weights
from g4export.exporter.readers.quantization.mlx import mlx_weights
from g4export.exporter.readers.quantization.modelopt import modelopt_weights
from g4export.exporter.readers.weights import Weight, float_weight

_FOUR_BIT = "Google's -qat-w4a16-ct or -qat-q4_0-gguf release"
# The format's name, and what to use in its place.
_REFUSED = {
    "awq": ("AutoAWQ", _FOUR_BIT),
    "gptq": ("GPTQ", _FOUR_BIT),
    "gemma": ("mobile QAT", "Google's -qat-q4_0-gguf or -qat-q4_0-unquantized release"),
    "bitsandbytes": ("bitsandbytes", "the BF16 release that it was made from"),
}
_ACTIVATION_SCALE = re.compile(r"\.(input|input_global|output|[qkv])_(scale|zero_point)$")
_ACTIVATION_NOTE = (
    "The checkpoint's scales for activations and caches are not used: only its weights are kept."
)


@dataclass(frozen=True)
class Quantization:
    format: str
    settings: Fields
    # Takes the quantized modules' tensors out of those that it is given.
    read: Callable[[Fields, dict[str, Tensor]], dict[str, Weight]] | None = None

    def weights(self, stored: dict[str, Tensor]) -> tuple[dict[str, Weight], list[str]]:
        """Every tensor, and notes."""
        if self.read is None:
            return {name: float_weight(tensor) for name, tensor in stored.items()}, []
        pool = {name: tensor for name, tensor in stored.items() if not _ACTIVATION_SCALE.search(name)}
        notes = [_ACTIVATION_NOTE] * (len(pool) < len(stored))
        weights = self.read(self.settings, pool)
        return weights | {name: float_weight(tensor) for name, tensor in pool.items()}, notes


def find_quantization(folder: Path, config: Fields) -> Quantization:
    if config.has("quantization"):
        return Quantization("MLX", config.section("quantization"), mlx_weights)
    settings = (config if config.has("quantization_config") else text_section(config)).section(
        "quantization_config"
    )
    method = settings.text("quant_method", "")
    if method == "compressed-tensors":
        return Quantization(method, settings, compressed_tensors_weights)
    if method == "modelopt" and settings.has("quant_algo"):
        return Quantization("ModelOpt", settings, modelopt_weights)
    if method == "modelopt" or (not method and files.is_listed(folder / "hf_quant_config.json")):
        settings = files.read_json(folder / "hf_quant_config.json").section("quantization")
        return Quantization("ModelOpt", settings, modelopt_weights)
    if method:
        name, instead = _REFUSED.get(method, (repr(method[:40]), "the model's BF16 or GGUF release"))
        settings.refuse(f"the weights are in the {name} format, which g4export does not read. Use {instead}")
    return Quantization("safetensors", settings)  # some QAT releases have settings with no method
