"""The object store, snapshots, checkpoints and the disk cache."""
