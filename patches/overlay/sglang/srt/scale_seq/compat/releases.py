"""Which release this tree was patched as. A build from source may state any version, or none."""

import functools

from packaging.specifiers import SpecifierSet

from sglang.srt.scale_seq.compat.release import RELEASE


@functools.cache
def within(specifiers: str) -> bool:
    """Whether the release lies in a range such as ">=0.5.19,<1.0.1". "" is every release."""
    return SpecifierSet(specifiers).contains(RELEASE, prereleases=True)
