"""The kit's operations. The build derives the blocking API in `_sync` from those in `_async`."""
