"""What a model is: its fields, their spelling in config.json, and the published presets."""

from dsv3.config.config import Config, Yarn, parse_setting
from dsv3.config.options import option

__all__ = ["Config", "Yarn", "option", "parse_setting"]
