"""The released home of these names."""

from oracle.traffic.model_config import MAX_CONFIG_BYTES, Config, Model, read_model

__all__ = ["MAX_CONFIG_BYTES", "Config", "Model", "read_model"]
