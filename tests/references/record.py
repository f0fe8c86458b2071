"""Records PyTorch's results anew. Run `python -m tests.references.record` in the checkout."""

from tests.references.recordings import RECORDINGS

if __name__ == "__main__":
    import torch

    for recording in RECORDINGS:
        recording.write(torch)
        print(f"{recording.path.name}: {recording.path.stat().st_size:,} bytes")
