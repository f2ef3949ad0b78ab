"""The earlier names of kinds.py, until their last importer has changed."""

from .kinds import FolderKind as Layout
from .kinds import config_file, list_shards
from .kinds import kind_of as layout_of

__all__ = ["Layout", "config_file", "layout_of", "list_shards"]
