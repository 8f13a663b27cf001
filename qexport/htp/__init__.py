"""The only package that touches QNN or the internals of ExecuTorch."""
