"""Keeps Triton's cache from serving a kernel that was compiled with other constants."""

from types import ModuleType


def hash_every_constant(jit: ModuleType) -> None:
    """Triton's hash of a kernel leaves out the constants that it reads as `module.NAME`."""
    finder = jit.DependenciesFinder
    if not (record := getattr(finder, "record_reference", None)):
        return

    def record_reference(self: ModuleType, value: object, *where: object) -> None:
        plain = isinstance(value, int | float | str | tuple)
        if not where and (plain or type(value).__name__ in ("constexpr", "dtype")):
            self.hasher.update(repr(value).encode())
        record(self, value, *where)

    finder.record_reference = record_reference
