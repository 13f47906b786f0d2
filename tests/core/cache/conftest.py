from tests.support.plan_cache import plans_directory  # noqa: F401
