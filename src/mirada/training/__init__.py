"""Training and fine-tuning. Read `run` first, then `loop`, `learner` and any one of the `objectives`.

This file imports nothing, so that the command line can list `settings` without loading PyTorch.
"""
