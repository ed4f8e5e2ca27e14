"""The error for a library that has changed something that the package relies on."""

from contextlib import suppress

from langchain_hivemem.errors import HiveMemError


class UnsupportedVersion(HiveMemError):
    def __init__(self, problem: str, *packages: str) -> None:
        super().__init__(problem, *packages)

    def __str__(self) -> str:
        problem, *packages = self.args
        return (
            f"{_installed('langchain-hivemem')} cannot work with "
            f"{' and '.join(map(_installed, packages))}: {problem}; "
            f"upgrade langchain-hivemem, or install an earlier {packages[0]}"
        )


def _installed(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    with suppress(PackageNotFoundError):
        return f"{package} {version(package)}"
    return package
