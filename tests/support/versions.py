"""Skipping a test of another package's feature on a version from before it."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def needs(package, tried):
    """`make test-lowest` installs versions that can be older than `tried`."""
    too_old = Version(version(package)) < Version(tried)
    return pytest.mark.skipif(too_old, reason=f"tried with {package} {tried} and later")
