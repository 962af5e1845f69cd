"""A program's state as a graph of objects: capturing it, restoring it in place, and comparing two captures.

Only `kinds.tensors` imports torch at module level. That module is loaded only if the program has imported torch.
"""
