"""The class of each field of `ServerArgs`, by its whole name. A release has only some of them."""
