"""What differs between families of vision-language models. A new family is one file, and a line here."""

from orarl.vision.base import Family
from orarl.vision.qwen import Qwen3Family, Qwen25Family
from orarl.vision.smolvlm import SmolVlmFamily

FAMILIES: dict[str, type[Family]] = {  # by the config's model_type
    "qwen2_5_vl": Qwen25Family,
    "qwen3_vl": Qwen3Family,
    "qwen3_5": Qwen3Family,
    "smolvlm": SmolVlmFamily,
}
