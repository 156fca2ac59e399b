"""The former name of `hf.tower`, which planning/outline.py still imports."""

from g4export.exporter.readers.hf.tower import names_tower, parse_tower_config

__all__ = ["names_tower", "parse_tower_config"]
