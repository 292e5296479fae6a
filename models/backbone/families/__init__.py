"""The model families. All but `Stock` run in gpro-data's own decode loop, and so can have GPR modules."""

from .family import Family, ImageFeatures
from .gemma4 import Gemma4, Gemma4Unified
from .qwen import Qwen3VL, Qwen25VL
from .qwen35 import Qwen35
from .smolvlm import SmolVLM
from .stock import Stock

__all__ = ["FAMILIES", "Family", "ImageFeatures", "Stock"]

# By what `catalog.family_of` says of a model.
FAMILIES: dict[str | None, type[Family]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_5": Qwen35,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    None: Stock,
}
