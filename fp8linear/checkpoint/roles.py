from .architecture.roles import *  # noqa: F403
