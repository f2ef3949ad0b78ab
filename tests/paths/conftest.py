from ..support.made_up import offer  # noqa: F401
