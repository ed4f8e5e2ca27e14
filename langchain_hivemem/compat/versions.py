"""The error that is raised when a dependency has changed a private detail that we rely on."""

from contextlib import suppress

from langchain_hivemem.errors import HiveMemError


class UnsupportedVersion(HiveMemError):
    """An installed library is incompatible. The message names the versions involved."""

    def __init__(self, problem: str, *packages: str) -> None:
        super().__init__(problem, *packages)

    def __str__(self) -> str:
        problem, *packages = self.args
        return (
            f"{_name_and_version('langchain-hivemem')} cannot work with "
            f"{' and '.join(map(_name_and_version, packages))}: {problem}; "
            f"upgrade langchain-hivemem, or install an earlier {packages[0]}"
        )


def _name_and_version(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    with suppress(PackageNotFoundError):
        return f"{package} {version(package)}"
    return package
