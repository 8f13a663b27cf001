"""This machine: the cache, processes, threads, stages and QNN's libraries."""
