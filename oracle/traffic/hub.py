"""These have moved to `oracle.models.hub`."""

from oracle.models.hub import config_of, first_line, is_hub_name, library

__all__ = ["config_of", "first_line", "is_hub_name", "library"]
