"""A release: the files that an app needs of each chip's bundle, and an index of them."""
