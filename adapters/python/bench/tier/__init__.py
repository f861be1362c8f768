"""The benchmark's second tier: six models of real size in PyTorch, each against a sweep of its learning rate."""
