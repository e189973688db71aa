"""From a config.json to the family and the hyperparameters that it describes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from d3gen.errors import InputError
from d3gen.models.config import HfConfig, ModelConfig, ModelFamily
from d3gen.models.dream import DREAM
from d3gen.models.llada import LLADA
from d3gen.models.llada2 import LLADA2
from d3gen.models.sdar import SDAR, SDAR_MOE

FAMILIES = {family.model_type: family for family in (LLADA2, SDAR, SDAR_MOE, LLADA, DREAM)}


@dataclass(frozen=True)
class Architecture:
    config: HfConfig
    family: ModelFamily
    model_config: ModelConfig

    @property
    def block_length(self) -> int:
        """The block length that the model was trained for."""
        return (self.family.has_block_variants and self.config.get("block_size")) or self.family.block_length

    @classmethod
    def from_config(cls, config: HfConfig) -> Self:
        model_type = str(config.get("model_type"))
        if model_type not in FAMILIES:
            raise InputError(f"its model_type is {model_type!r}, and d3gen supports {', '.join(FAMILIES)}")
        return cls(config, FAMILIES[model_type], FAMILIES[model_type].parse_config(config))

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            return cls.from_config(msgspec.json.decode(path.read_bytes(), type=dict[str, Any]))
        except KeyError as error:
            raise InputError(f"cannot use {path}: it has no field {error}") from None
        except (OSError, ValueError, TypeError, msgspec.DecodeError) as error:
            raise InputError(f"cannot use {path}: {error}") from None
