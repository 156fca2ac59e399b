"""The tower probe's outputs, worked out afresh from a checkpoint, as `source_probe` does the model's."""

from __future__ import annotations

from g4export.bundle.probe import TowerProbe
from g4export.bundle.reader import Bundle
from g4export.errors import CheckpointError
from g4export.exporter.checkpoint import Checkpoint
from g4export.exporter.reference import Weights
from g4export.exporter.tower_reference import run_tower_probe
from g4export.exporter.tower_weights import tower_matrices, tower_recipe
from g4export.packing.rounding import convert
from g4export.targets import TARGETS


def probe_source_tower(bundle: Bundle, checkpoint: Checkpoint) -> TowerProbe:
    manifest, tower = bundle.manifest, checkpoint.tower
    if not (tower and manifest.tower) or tower.config.tensor_shapes() != manifest.tower.tensor_shapes():
        raise CheckpointError(
            f"{checkpoint.name} lacks the bundle's vision tower. "
            f"Give the checkpoint that it was built from: {manifest.source.name}."
        )
    recipe = tower_recipe(tower, manifest.quant, TARGETS[manifest.target].gpu)
    matrices = {name: convert(matrix, recipe[name]) for name, matrix in tower_matrices(tower).items()}
    return run_tower_probe(tower, Weights(checkpoint, matrices))
