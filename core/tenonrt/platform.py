"""The calls that depend on the operating system, for plugins."""

from tenonrt._support.platform import (
    CacheSizes,
    count_usable_cores,
    count_usable_cpus,
    create_native_lock,
    create_thread_key,
    find_c_symbol,
    free_c_memory,
    get_cache_sizes,
    list_processor_features,
    make_executable,
    map_private_memory,
    register_fork_hooks,
    request_amx_permission,
)

__all__ = [
    "CacheSizes",
    "count_usable_cores",
    "count_usable_cpus",
    "create_native_lock",
    "create_thread_key",
    "find_c_symbol",
    "free_c_memory",
    "get_cache_sizes",
    "list_processor_features",
    "make_executable",
    "map_private_memory",
    "register_fork_hooks",
    "request_amx_permission",
]
