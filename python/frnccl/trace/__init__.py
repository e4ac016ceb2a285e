"""Reading and writing traces. Nothing here imports torch or the extension."""
