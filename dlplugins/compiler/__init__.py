"""The loop IR, lowering to it, and the passes that every backend shares."""
