from .architecture.families import *  # noqa: F403
