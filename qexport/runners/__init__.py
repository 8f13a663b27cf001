"""What each of ExecuTorch's stock LLM runners expects of a bundle."""
