"""Reading the lists of this folder."""


def names(*groups):
    return [name for group in groups for text in group.values() for name in text.split()]


def unsettled(found, settled):
    return [name for name in found if name not in settled]
