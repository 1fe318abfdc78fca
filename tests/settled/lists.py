"""Reading the lists of this folder."""

from fnmatch import fnmatchcase


def names(*groups):
    return [name for group in groups for text in group.values() for name in text.split()]


def unsettled(found, patterns):
    return [name for name in found if not any(fnmatchcase(name, p) for p in patterns)]
