"""Merging a PEFT LoRA adapter into a checkpoint's matrices as they are read."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from g4export.config import ModelConfig
from g4export.errors import CheckpointError
from g4export.exporter.checkpoint import Checkpoint, Tower
from g4export.exporter.readers import files
from g4export.exporter.readers.bits import FP4_LEVELS
from g4export.exporter.readers.fields import Fields
from g4export.exporter.readers.files import Tensor
from g4export.exporter.readers.hf.safetensors_file import read_header
from g4export.exporter.readers.hf.text import read_chat_template
from g4export.exporter.readers.hf.tower import is_vision, tower_name
from g4export.exporter.readers.tensor_table import Renamer, Shape, hf_name, is_unused
from g4export.exporter.readers.weights import cut, float_weight, norm_multiplier, vector
from g4export.packing.encoding import FLOAT32, Rows
from g4export.packing.matrix import Matrix

Factors = Callable[[], tuple[np.ndarray, np.ndarray]]  # [out, rank] and [rank, in]
Loader = Callable[[Tensor], np.ndarray]

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?[AB](\.weight)?")
_EXPERTS = re.compile(r"(layers\.\d+\.experts)(\.(gate_up|down)_proj)?")
# Each of these computes something other than W + B A.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "trainable_token_indices",
)
# The others, such as PiSSA, change the base weights too.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")
_OWN_MERGE = "Merge it with PEFT's merge_and_unload, and build from the result"


@dataclass(frozen=True)
class _Update:
    matrix: str
    factors: Factors
    scale: float


def merge_lora(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    settings, stored = _read_adapter(folder)
    # An adapter may change the embedding and not the head, or the reverse.
    config = replace(checkpoint.config, tied_head=False)
    base = checkpoint.matrices | {"lm_head": checkpoint.matrices[checkpoint.config.head_name]}
    matrices, vectors = dict(base), dict(checkpoint.vectors)
    used = {key: tensor for key, tensor in stored.items() if _is_used(key, config)}
    seeing = {key: stored[key] for key in stored if checkpoint.tower and is_vision(_module_path(key))}
    if not used and not seeing:
        raise CheckpointError(f"The adapter in {folder} changes nothing in the text model. Build without it.")
    for key, tensor in used.items():
        if not _FACTOR.fullmatch(key):
            _replace_whole(tensor, hf_name(_module_path(key)), config, matrices, vectors)
    for update in _updates(used, settings, config, config.tensor_shapes(), hf_name):
        _check_mergeable(update.matrix, checkpoint)
        matrices[update.matrix] = _merged(matrices[update.matrix], update)
    if settings.flag("ensure_weight_tying") and checkpoint.config.tied_head:
        changed = "lm_head" if matrices["embed_tokens"] is base["embed_tokens"] else "embed_tokens"
        matrices["embed_tokens"] = matrices["lm_head"] = matrices[changed]
    template = read_chat_template(folder) or checkpoint.chat_template
    notes = _notes(
        [base[name] for name in base if matrices[name] is not base[name]],
        len(stored) - len(used) - len(seeing),
    )
    notes += ["The adapter's chat template replaces the model's."] * (template != checkpoint.chat_template)
    return replace(
        checkpoint,
        name=f"{checkpoint.name} + {folder.name}",
        config=config,
        matrices=matrices,
        vectors=vectors,
        tower=checkpoint.tower and _merge_tower(checkpoint.tower, seeing, settings, config),
        chat_template=template,
        notes=(*checkpoint.notes, *notes),
    )


def _merge_tower(tower: Tower, stored: dict[str, Tensor], settings: Fields, config: ModelConfig) -> Tower:
    matrices, vectors = dict(tower.matrices), dict(tower.vectors)

    def rename(path: str) -> str:
        """Trainers name either a clipped product or the plain one inside it."""
        return inner if (inner := f"{tower_name(path)}.linear") in matrices else tower_name(path)

    for key, tensor in stored.items():
        if not _FACTOR.fullmatch(key):
            _replace_whole(tensor, rename(_module_path(key)), config, matrices, vectors)
    for update in _updates(stored, settings, config, tower.config.tensor_shapes(), rename):
        matrices[update.matrix] = _merged(matrices[update.matrix], update)
    return replace(tower, matrices=matrices, vectors=vectors)


def _read_adapter(folder: Path) -> tuple[Fields, dict[str, Tensor]]:
    settings = files.read_json(folder / "adapter_config.json")
    if settings.has("lora_parameters"):
        settings.refuse("this is an MLX adapter. Merge it with mlx_lm.fuse, and build from the result")
    settings.choice("peft_type", ("LORA",))
    for variant in filter(settings.values.get, _VARIANTS):
        settings.refuse(f"it sets {variant}, which is not plain LoRA. {_OWN_MERGE}")
    if settings.values.get("init_lora_weights") not in _PLAIN_STARTS:
        settings.refuse(f"its init_lora_weights changes the base model's weights too. {_OWN_MERGE}")
    weights = folder / "adapter_model.safetensors"
    if not files.is_listed(weights) and files.is_listed(weights.with_suffix(".bin")):
        raise CheckpointError(
            f"{folder} has only pickled weights, which can run code and are not read. "
            "Load the adapter with PEFT and save it again as safetensors."
        )
    return settings, read_header(weights)


def _module_path(key: str) -> str:
    """The name of the module in the model that was trained."""
    factor = _FACTOR.fullmatch(key)
    return (factor["module"] if factor else key).removeprefix("base_model.model.").replace(".base_layer", "")


def _is_used(key: str, config: ModelConfig) -> bool:
    name = hf_name(_module_path(key))
    return name is not None and not is_unused(name, config)


def _replace_whole(
    tensor: Tensor,
    name: str | None,
    config: ModelConfig,
    matrices: dict[str, Matrix],
    vectors: dict[str, np.ndarray],
) -> None:
    """An adapter holds its `modules_to_save`, and any embedding that it adapts, in full."""
    if name in matrices and tensor.shape == matrices[name].shape:
        matrices[name] = cut(tensor.name, float_weight(tensor), 0, tensor.shape[0])
    elif name in vectors and tensor.shape == vectors[name].shape:
        vectors[name] = norm_multiplier(vector(tensor.name, float_weight(tensor)), config)
    else:
        raise _mismatch(tensor)


def _updates(
    stored: dict[str, Tensor],
    settings: Fields,
    config: ModelConfig,
    shapes: dict[str, Shape],
    rename: Renamer,
) -> Iterator[_Update]:
    load = lru_cache(maxsize=8)(_load)  # every expert of a layer reads the same four factors
    for key, a in stored.items():
        if not (factor := _FACTOR.fullmatch(key)):
            continue
        stem, suffix = f"{factor['module']}.lora_{factor['embedding'] or ''}", factor[3] or ""
        for missing in {f"{stem}A{suffix}", f"{stem}B{suffix}"} - stored.keys():
            raise CheckpointError(f"The adapter lacks the tensor {missing}. Save it again.")
        if a is (b := stored[f"{stem}B{suffix}"]):
            continue
        path = _module_path(key)
        name = rename(path) or ""
        if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[1] or not a.shape[0]:
            raise _mismatch(a)
        if config.experts and (experts := _EXPERTS.fullmatch(name)) and f"{experts[1]}.0.up_proj" in shapes:
            yield from _expert_updates(experts[1], _Pair(a, b, load, config.experts), path, settings, config)
            continue
        pair = _Pair(a, b, load, transposed=bool(factor["embedding"]))
        if shapes.get(name) != pair.shape:
            raise _mismatch(a)
        yield _Update(name, pair.factors(), _scale(settings, path, pair.rank))


@dataclass(frozen=True)
class _Pair:
    """A is [experts, rank, in] and B is [out, rank, experts], each with two of its axes joined."""

    a: Tensor
    b: Tensor
    load: Loader
    experts: int = 1
    transposed: bool = False  # B A is [in, out]

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.b.shape[0], self.a.shape[1])[:: -1 if self.transposed else 1]

    def factors(self, expert: int = 0, first_row: int = 0) -> Factors:
        def read() -> tuple[np.ndarray, np.ndarray]:
            a = self.load(self.a)[expert * self.rank : (expert + 1) * self.rank]
            b = self.load(self.b)[:, expert :: self.experts]
            left, right = (a.T, b.T) if self.transposed else (b, a)
            return left[first_row:], right

        return read


def _expert_updates(
    prefix: str, pair: _Pair, path: str, settings: Fields, config: ModelConfig
) -> Iterator[_Update]:
    """PEFT's keys do not say which fused tensor they adapt, or which way round, but their shapes do."""
    width, hidden = config.expert_width, config.hidden_size
    fused = {(2 * width, hidden): "gate_up", (hidden, width): "down"}
    if pair.shape not in fused:
        pair = replace(pair, transposed=True)
    if pair.shape not in fused or pair.a.shape[0] % config.experts:
        raise _mismatch(pair.a)
    scale = _scale(settings, f"{path.rpartition('.experts')[0]}.experts.{fused[pair.shape]}_proj", pair.rank)
    for expert in range(config.experts):
        for place, kind in enumerate(fused[pair.shape].split("_")):
            yield _Update(f"{prefix}.{expert}.{kind}_proj", pair.factors(expert, place * width), scale)


def _scale(settings: Fields, path: str, rank: int) -> float:
    patterns = settings.section("alpha_pattern")
    try:
        key = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", path)), None)
    except re.error as error:
        patterns.refuse(f"alpha_pattern holds an invalid pattern ({error})")
    alpha = settings.number("lora_alpha", 8) if key is None else patterns.number(key)
    return alpha / (rank**0.5 if settings.flag("use_rslora") else rank)


def _load(tensor: Tensor) -> np.ndarray:
    return cut(tensor.name, float_weight(tensor), 0, tensor.shape[0]).decode()


def _check_mergeable(name: str, checkpoint: Checkpoint) -> None:
    if ".experts." not in name or not name.endswith("down_proj") or checkpoint.format != "GGUF":
        return
    encoding = checkpoint.matrices[name].encoding
    if encoding.codebook == FP4_LEVELS and encoding.format.block == 16:
        raise CheckpointError(
            f"The adapter changes {name}, whose scale an NVFP4 GGUF folds into the router's. "
            "Give the base model as safetensors, or as another GGUF."
        )


def _merged(base: Matrix, update: _Update) -> Matrix:
    def read(start: int, stop: int) -> Rows:
        left, right = update.factors()
        values = (left[start:stop] * np.float32(update.scale)) @ right
        values += base.read(start, stop).decode()
        return Rows(FLOAT32, values)

    return Matrix(base.shape, FLOAT32, read)


def _notes(changed: list[Matrix], unused: int) -> list[str]:
    notes = []
    if quantized := sum(matrix.encoding.format.quantized for matrix in changed):
        notes.append(f"The adapter changes {quantized} quantized matrices, which are read as floats.")
    if unused:
        notes.append(
            f"{unused} of the adapter's tensors, for unbuilt towers or unused K and V, are left out."
        )
    return notes


def _mismatch(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        f"The adapter's {tensor.name}, of shape {list(tensor.shape)}, matches nothing in the model. "
        "Check that it was trained on this model and size."
    )
