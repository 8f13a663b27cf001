"""ExecuTorch's stock LLM runners. Nothing outside this folder asks which of them a file is for.

To add one, subclass `runner.Runner`, and name it in `records.RunnerLayout` and `table.RUNNERS`.
"""
